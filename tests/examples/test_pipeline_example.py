import os
import subprocess
import sys
from pathlib import Path

from pgtasks.migrations import migrate

EXAMPLE = Path(__file__).parents[2] / "examples" / "pipeline.py"


def test_the_pipeline_runs_each_step_once_and_skips_the_bad_upload(empty_database):
    migrate(empty_database)
    result = subprocess.run(
        [sys.executable, EXAMPLE],
        env=os.environ | {"PGTASKS_DATABASE_URL": empty_database},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [
        "listing the uploads",
        "published a total of 740",
        "Report(total=740, skipped=['east.csv'])",
    ]
