import subprocess
import sys

import pytest

from tests.support.workers import ROOT


@pytest.mark.timeout(900)
def test_the_audit_passes_after_one_fault_of_each_kind():
    command = [sys.executable, "-m", "tests.chaos", "--tasks", "10000", "--faults", "13"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as run:
        try:
            report = run.stdout.read()
            assert run.wait() == 0, report
        finally:
            run.terminate()
    assert "1 promote standby" in report
