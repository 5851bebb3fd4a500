"""Runs the projects in examples/ as their users would."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def copy_example(name, tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(ROOT / "examples" / name, tmp_path / name, ignore=ignored)


def run_python(directory, *args, code=0, **environment):
    """Run Python in `directory`, assert that it exits with `code`, and return its output."""
    process = subprocess.run(
        [sys.executable, *args],
        cwd=directory,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert process.returncode == code, process.stdout
    return process.stdout
