"""A script that stops a server when its parent process exits, even by SIGKILL.

watchdog.py PARENT_PID SERVER_PID PID_FILE TEMP_DIRECTORY
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress

POLL_INTERVAL_SECONDS = 0.1
SHUTDOWN_TIMEOUT_SECONDS = 60


def watch_parent(parent_pid: str, server_pid: str, pid_file: str, temp_directory: str) -> None:
    """Wait for `parent_pid` to exit, then stop the server and delete any `temp_directory`."""
    while os.getppid() == int(parent_pid):
        time.sleep(POLL_INTERVAL_SECONDS)
    with suppress(ProcessLookupError):
        os.kill(int(server_pid), signal.SIGINT)
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        while os.path.exists(pid_file) and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL_SECONDS)
    if temp_directory:
        shutil.rmtree(temp_directory, ignore_errors=True)


if __name__ == "__main__":
    watch_parent(*sys.argv[1:])
