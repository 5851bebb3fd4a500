"""Real `pgtasks worker` processes."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]


def has_exited(pid):
    """A zombie counts as exited, because a container may have no init process to reap it."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class WorkerProcess:
    """A supervisor and its descendants. `concurrency=1` is passed as `--concurrency 1`."""

    def __init__(self, app, log_path, environment, **options):
        arguments = [sys.executable, "-m", "pgtasks", "worker", "--app", app]
        for name, value in options.items():
            flag = "--" + name.replace("_", "-")
            arguments += [flag] if value is True else [flag, str(value)]
        self._log_path = log_path
        with log_path.open("a") as output:
            self._popen = subprocess.Popen(
                arguments,
                cwd=ROOT,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self.pid = self._popen.pid
        self._supervisor = psutil.Process(self.pid)
        self._frozen_processes = []

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def running(self):
        return self._popen.poll() is None

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log)

    def read_log_records(self):
        """Parse the log of a worker with `log_format="json"`, and omit the task events.

        Output that is not JSON, such as the traceback of an uncaught exception, raises.
        """
        records = map(json.loads, self.log.splitlines())
        return [record for record in records if "event" not in record]

    def read_log_warnings(self):
        """Return the records of `read_log_records` that are above INFO or have a traceback."""
        return [
            record
            for record in self.read_log_records()
            if record["level"] not in ("debug", "info") or "exception" in record
        ]

    def children(self):
        return self._supervisor.children()

    def list_descendants(self):
        return self._supervisor.children(recursive=True)

    def signal(self, signal_number):
        self._popen.send_signal(signal_number)

    def wait(self):
        """Wait for the supervisor to exit, and return its exit code."""
        return self._popen.wait(60)

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.wait()

    def freeze(self):
        """Send SIGSTOP to every process, to simulate a paused machine. Return their pids."""
        unvisited = [self._supervisor]
        while unvisited:
            with suppress(psutil.NoSuchProcess):
                # Suspend the parent first, so that its list of children is final.
                (process := unvisited.pop()).suspend()
                self._frozen_processes.append(process)
                unvisited += process.children()
        return [process.pid for process in self._frozen_processes]

    def resume(self):
        self._signal_frozen(signal.SIGCONT)

    def kill(self):
        """Send SIGKILL to every process at once, to simulate a power failure."""
        if self.running:
            self.freeze()
        self._signal_frozen(signal.SIGKILL)
        self._popen.wait()

    def _signal_frozen(self, signal_number):
        while self._frozen_processes:
            with suppress(psutil.NoSuchProcess):
                self._frozen_processes.pop().send_signal(signal_number)


class WorkerGroup:
    """Starts workers for one app, and kills them all when its `with` block ends."""

    def __init__(self, app, log_directory, **environment):
        self.workers = []
        self._app = app
        self._log_directory = log_directory
        self._environment = environment

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()

    def start(self, url, **options):
        log_path = self._log_directory / f"worker-{len(self.workers)}.log"
        environment = self._environment | {"PGTASKS_DATABASE_URL": url}
        self.workers.append(WorkerProcess(self._app, log_path, environment, **options))
        return self.workers[-1]
