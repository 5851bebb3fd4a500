"""Installation of pgtasks outside the checkout.

By default only the wheel is tested, with this environment's dependencies. PGTASKS_TEST_INSTALLS=1
tests each package format in an environment that has only its declared dependencies.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ISOLATED = os.environ.get("PGTASKS_TEST_INSTALLS") == "1"

JOBS = """
import pgtasks

app = pgtasks.App()

@app.task(name="where")
def where() -> str:
    return pgtasks.__file__
"""


def run_command(*command, cwd, code=0, **environment):
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout + result.stderr


def build_distribution(package_format, directory):
    """Return a pip requirement, built from a copy so that the checkout gets no build files."""
    source = directory / "source"
    for name in ("pgtasks", "migrations"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if package_format == "git":
        author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for step in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Source"]):
            run_command("git", *step, cwd=source)
        return f"git+{source.as_uri()}"
    isolation = [] if ISOLATED else ["--no-isolation"]
    run_command(sys.executable, "-m", "build", f"--{package_format}", *isolation, cwd=source)
    return next((source / "dist").iterdir())


@pytest.mark.timeout(600)
@pytest.mark.parametrize("package_format", ["wheel", "sdist", "git"] if ISOLATED else ["wheel"])
def test_an_installed_copy_migrates_and_runs_a_task(package_format, tmp_path, empty_database):
    venv_directory = tmp_path / "environment"
    venv.create(venv_directory, symlinks=True)
    [site_packages] = venv_directory.glob("lib/*/site-packages")
    pip = (sys.executable, "-m", "pip", "--python", venv_directory / "bin/python")
    offline = [] if ISOLATED else ["--no-deps", "--no-index"]
    run_command(
        *pip,
        "install",
        "--no-compile",
        *offline,
        build_distribution(package_format, tmp_path),
        cwd=tmp_path,
    )
    if not ISOLATED:
        # Python does not follow the .pth files there, so the checkout is not importable.
        (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "jobs.py").write_text(JOBS)

    def run_pgtasks(*arguments, code=0):
        executable = venv_directory / "bin/pgtasks"
        return run_command(
            executable, *arguments, cwd=tmp_path, code=code, DATABASE_URL=empty_database
        )

    run_pgtasks("migrate")
    run_pgtasks("task", "enqueue", "where")
    run_pgtasks("worker", "--app", "jobs:app", "--burst")
    assert str(site_packages / "pgtasks") in run_pgtasks(
        "task", "ls", "--state", "completed", "--json"
    )
    for pattern in ("py.typed", "web/templates/*", "web/static/*"):
        assert any((site_packages / "pgtasks").glob(pattern))
    if ISOLATED:
        [line] = run_pgtasks("web", code=1).splitlines()
        assert "pgtasks[web]" in line
