"""The life cycle of an embedded server."""

import fcntl
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Self
from urllib.parse import urlencode

from pgtasks.embedded.account import Account
from pgtasks.embedded.binaries import find_binary_directory, get_requested_version
from pgtasks.errors import ConfigurationError, DatabaseUnavailable

HOST = "127.0.0.1"
START_TIMEOUT_SECONDS = 120
# Long enough for the watchdog of a killed parent process to stop its server.
LOCK_TIMEOUT_SECONDS = 2
POLL_INTERVAL_SECONDS = 0.02

# URL parameters that override libpq environment variables which would break the connection.
_LIBPQ_OVERRIDES = {
    "PGHOSTADDR": ("hostaddr", HOST),
    "PGSSLMODE": ("sslmode", "disable"),
    "PGREQUIRESSL": ("sslmode", "disable"),
    "PGSSLROOTCERT": ("sslrootcert", ""),
    "PGGSSENCMODE": ("gssencmode", "disable"),
    "PGCHANNELBINDING": ("channel_binding", "disable"),
    "PGTARGETSESSIONATTRS": ("target_session_attrs", "any"),
    "PGOPTIONS": ("options", ""),
}


class EmbeddedPostgres:
    """A password-protected PostgreSQL server on loopback that stops when this process exits.

    The data persists in `directory`; the default is a temporary directory that `close` deletes.
    `version` is a major version. `settings` are server parameters, applied at each start.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        version: int | str | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self._version = get_requested_version(version)
        self._is_temporary = directory is None
        directory = directory or tempfile.mkdtemp(prefix="pgtasks-")
        self.directory = Path(directory).expanduser().resolve()
        self.data = self.directory / "data"
        self.log = self.directory / "postgres.log"
        self.settings = dict(settings or {})
        self.port = 0
        self._account = Account()
        self._lock: IO[str] | None = None
        self._server: subprocess.Popen[str] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        """The superuser's connection URL. Raises `ConfigurationError` before the first `start`."""
        if not self.port:
            raise ConfigurationError("the embedded database has no URL yet: call start() first")
        password = (self.directory / "password").read_text()
        has_service = "PGSERVICE" in os.environ  # a service file can set any of the parameters
        overrides = dict(v for k, v in _LIBPQ_OVERRIDES.items() if has_service or k in os.environ)
        query = f"?{urlencode(overrides)}" if overrides else ""
        return f"postgresql://postgres:{password}@{HOST}:{self.port}/postgres{query}"

    def get_binary_path(self, name: str) -> Path:
        """Return the path of a binary of this server's version, such as psql or pg_basebackup."""
        return self._binary_directory / name

    def start(self) -> Self:
        """Start the server and wait until it accepts connections.

        A restart keeps the data and the URL. Raises `ConfigurationError` if `directory` is locked
        or unusable, and `DatabaseUnavailable` if the server does not start.
        """
        if self._server and self._server.poll() is None:
            return self
        self.stop()
        try:
            self._lock_directory()
            if not self.data.exists():
                self._initialize_data_directory()
            self.port = self.port or self._choose_port()
            self._start_processes()
        except BaseException as error:
            self.crash()
            if isinstance(error, OSError) and not isinstance(error, DatabaseUnavailable):
                message = f"cannot store a database in {self.directory}: {error}"
                raise ConfigurationError(message) from error
            raise
        return self

    def stop(self) -> None:
        """Disconnect the clients and shut down cleanly."""
        self._stop_processes(signal.SIGINT)

    def crash(self) -> None:
        """Shut down immediately, so that the next start performs crash recovery."""
        self._stop_processes(signal.SIGQUIT)

    def close(self) -> None:
        """Stop the server, and delete its directory if that is temporary."""
        if self._is_temporary:
            self.crash()
            shutil.rmtree(self.directory, ignore_errors=True)
        else:
            self.stop()

    @cached_property
    def _binary_directory(self) -> Path:
        version_file = self.data / "PG_VERSION"
        data_version = int(version_file.read_text()) if version_file.exists() else None
        if data_version and self._version not in (None, data_version):
            raise ConfigurationError(
                f"{self.directory} holds data of PostgreSQL {data_version}, not {self._version}; "
                "use another directory"
            )
        return find_binary_directory(data_version or self._version, self._account)

    def _lock_directory(self) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(self.directory.iterdir()):
            (self.directory / "lock").touch()
            (self.directory / ".gitignore").write_text("*\n")
        elif not any((self.directory / name).exists() for name in ("lock", "data/PG_VERSION")):
            raise ConfigurationError(
                f"{self.directory} holds other files, which a database could overwrite; "
                "use a new or empty directory"
            )
        self._lock = (self.directory / "lock").open("a")
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(POLL_INTERVAL_SECONDS)
        raise ConfigurationError(
            f"the database in {self.directory} is already in use; stop the program that runs it, "
            "or use another directory"
        )

    def _initialize_data_directory(self) -> None:
        initdb = self.get_binary_path("initdb")
        password = self.directory / "password"
        password.touch(mode=0o600)
        password.write_text(secrets.token_hex(16))
        # Renamed when complete, so that an interrupted start leaves no partial data directory.
        staging_directory = Path(tempfile.mkdtemp(prefix="data-", dir=self.directory))
        options = [
            f"--pgdata={self._account.grant_access(staging_directory)}",
            f"--pwfile={self._account.grant_access(password)}",
            "--username=postgres",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            f"--locale={'C.UTF-8' if sys.platform == 'linux' else 'en_US.UTF-8'}",
            *(["--no-sync"] if self._is_temporary else []),
        ]
        result = self._account.run([initdb, *options])
        if result.returncode:
            shutil.rmtree(staging_directory)
            raise _create_startup_error(result.stdout)
        staging_directory.rename(self.data)

    def _choose_port(self) -> int:
        """Return the previous port if it is free, so that a saved URL stays valid, or a new one."""
        port_file = self.directory / "port"
        try:
            port = _probe_port(int(port_file.read_text()))
        except OSError, ValueError:
            port = _probe_port(0)
        port_file.write_text(str(port))
        return port

    def _start_processes(self) -> None:
        assert self._lock
        postgres = self.get_binary_path("postgres")
        network = {"listen_addresses": HOST, "port": self.port, "unix_socket_directories": ""}
        options = [f"--{name}={value}" for name, value in (self.settings | network).items()]
        with self.log.open("w") as log:
            command = [str(postgres), "-D", self._account.grant_access(self.data), *options]
            self._server = self._account.spawn(command, log)
        pid_file = self.data / "postmaster.pid"
        temporary_directory = self.directory if self._is_temporary else ""
        arguments = [os.getpid(), self._server.pid, pid_file, temporary_directory]
        self._watchdog = subprocess.Popen(
            [sys.executable, "-IS", Path(__file__).with_name("watchdog.py"), *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[self._lock.fileno()],  # holds the directory lock until the server exits
            start_new_session=True,
        )
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not _is_ready(pid_file, self._server.pid):
            if self._server.poll() is not None or time.monotonic() > deadline:
                raise _create_startup_error(self.log.read_text(errors="replace"))
            time.sleep(POLL_INTERVAL_SECONDS)

    def _stop_processes(self, stop_signal: signal.Signals) -> None:
        if self._server:
            self._server.send_signal(stop_signal)
            self._server.wait()
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.wait()
        if self._lock:
            self._lock.close()
        self._server = self._watchdog = self._lock = None


def _probe_port(port: int) -> int:
    with socket.create_server((HOST, port)) as probe:
        return int(probe.getsockname()[1])


def _is_ready(pid_file: Path, pid: int) -> bool:
    try:
        fields = pid_file.read_bytes().split()
    except FileNotFoundError:
        return False
    return fields[:1] == [b"%d" % pid] and fields[-1] in (b"ready", b"standby")


def _create_startup_error(output: str) -> DatabaseUnavailable:
    reason = " ".join(output.strip().splitlines()[-4:])
    return DatabaseUnavailable(f"the embedded PostgreSQL did not start: {reason}")
