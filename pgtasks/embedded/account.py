"""Runs PostgreSQL's binaries, which refuse to run as root."""

import os
import pwd
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Command = Sequence[str | Path]


class Account:
    """The operating system user that runs the server: the current one, or `nobody` for root."""

    def __init__(self) -> None:
        self._user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self._descriptors: list[int] = []

    def change_owner(self, path: Path) -> None:
        """Make the account the owner of `path`."""
        if self._user:
            os.chown(path, self._user.pw_uid, self._user.pw_gid)

    def grant_access(self, path: Path) -> str:
        """Make the account own `path`. Return an alias that the next spawned process can open."""
        self.change_owner(path)
        if not self._user or sys.platform != "linux":
            return str(path)
        # A descriptor works even if the account cannot traverse a parent, such as /root.
        self._descriptors.append(os.open(path, os.O_RDONLY))
        return f"/proc/self/fd/{self._descriptors[-1]}"

    def spawn(self, command: Command, output: Any) -> subprocess.Popen[str]:
        """Start `command` in a new session, with stdout and stderr redirected to `output`."""
        descriptors, self._descriptors = self._descriptors, []
        try:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                text=True,
                cwd="/",
                env={"PATH": os.defpath},  # excludes PGDATA, PGPORT and other libpq variables
                pass_fds=descriptors,
                start_new_session=True,  # after Ctrl-C, workers need the database to finish
                user=self._user.pw_uid if self._user else None,
                group=self._user.pw_gid if self._user else None,
                extra_groups=[] if self._user else None,
            )
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def run(self, command: Command) -> subprocess.CompletedProcess[str]:
        """Run `command` until it exits, and capture its output."""
        with self.spawn(command, subprocess.PIPE) as process:
            output, _ = process.communicate()
        return subprocess.CompletedProcess(command, process.returncode, output)
