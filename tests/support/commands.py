"""Runs `pgtasks` commands as subprocesses in a temporary project directory."""

import os
import re
import subprocess
import sys
from textwrap import dedent

from tests.support.waiting import wait_until

HEADER = "import os, pathlib, time\nimport pgtasks\n\napp = pgtasks.App()\n"


class Command:
    """A running `pgtasks` process, whose stdout and stderr go to `log_path`."""

    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path

    @property
    def output(self):
        return self._log_path.read_text()

    def wait_for_output(self, pattern):
        """Wait until the output matches `pattern`, and return the match."""
        return wait_until(lambda: re.search(pattern, self.output), 90)

    def wait(self):
        return self.process.wait(90)

    def stop(self):
        self.process.terminate()
        return self.wait()


class Project:
    """Kills the commands that it started when its `with` block ends."""

    def __init__(self, directory):
        self.directory = directory
        self._commands = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for command in self._commands:
            command.process.kill()
            command.process.wait()

    def write_app(self, source=""):
        """Write jobs.py, which defines `app` and then runs `source`."""
        (self.directory / "jobs.py").write_text(HEADER + dedent(source))

    def start(self, *arguments, **environment):
        log_path = self.directory / f"output-{len(self._commands)}.log"
        with log_path.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "pgtasks", *map(str, arguments)],
                cwd=self.directory,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self._commands.append(Command(process, log_path))
        return self._commands[-1]

    def start_worker(self, app, *arguments):
        """Start a worker for jobs.py on the database and schema of `app`."""
        options = ("--app", "jobs:app", "--schema", app.schema, *arguments)
        return self.start("worker", *options, PGTASKS_DATABASE_URL=app.conninfo)
