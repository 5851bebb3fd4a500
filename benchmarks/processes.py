"""Child processes, their logs and their memory."""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.systems import NODE_ENVIRONMENT, PACKAGE_DIRECTORY


class BenchmarkError(Exception):
    """A case did not do the work that it was to measure."""


def check_condition(condition: object, message: str) -> None:
    if not condition:
        raise BenchmarkError(message)


def build_environment(url: str, **variables: str) -> dict[str, str]:
    return {**os.environ, **NODE_ENVIRONMENT, "PGTASKS_DATABASE_URL": url, **variables}


def run_command(command: list[str], url: str) -> str:
    result = subprocess.run(
        command,
        env=build_environment(url),
        cwd=PACKAGE_DIRECTORY.parent,
        capture_output=True,
        text=True,
        timeout=300,
    )
    check_condition(
        result.returncode == 0, f"exit code {result.returncode}: {result.stderr[-1500:]}"
    )
    return result.stdout


def run_json_command(command: list[str], url: str) -> Any:
    return json.loads(run_command(command, url).splitlines()[-1])


class Process:
    def __init__(self, popen: psutil.Popen, log: Path) -> None:
        self.popen = popen
        self.log = log

    def list_processes(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self.popen, *self.popen.children(recursive=True)]
        return []

    def get_memory_mb(self, field: str = "VmHWM") -> float:
        """Return the megabytes of the largest process: peak, or current with `VmRSS`."""
        sizes = []
        for process in self.list_processes():
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                sizes += re.findall(rf"{field}:\s+(\d+)", status)
        return max(map(int, sizes)) * 1024 / 1e6

    def wait_until(
        self, condition: Callable[[], object], description: str, timeout: float = 60
    ) -> None:
        deadline = time.monotonic() + timeout
        while not condition():
            if self.popen.poll() is not None:
                raise BenchmarkError(f"the process exited: {self.log.read_text()[-1500:]}")
            check_condition(
                time.monotonic() < deadline,
                f"waited {timeout:g} s for {description}; see {self.log}",
            )
            time.sleep(0.005)

    def wait_until_idle(self) -> None:
        """Wait until the processes use less than 0.1 s of CPU in 0.5 s."""

        def get_cpu_seconds() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in self.list_processes())

        def is_idle() -> bool:
            before = get_cpu_seconds()
            time.sleep(0.5)
            return get_cpu_seconds() - before < 0.1

        self.wait_until(is_idle, "start-up to end")

    def kill(self) -> None:
        # Suspend all first, so that no process reacts to another's exit.
        processes = self.list_processes()
        for send_signal in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    send_signal(process)
        self.popen.wait()


@contextmanager
def start_process(command: list[str], log: Path, url: str, **variables: str) -> Iterator[Process]:
    with log.open("a") as file:
        popen = psutil.Popen(
            command,
            env=build_environment(url, **variables),
            cwd=PACKAGE_DIRECTORY.parent,
            stdout=file,
            stderr=file,
        )
    process = Process(popen, log)
    try:
        yield process
    finally:
        process.kill()
