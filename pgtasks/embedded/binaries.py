"""Finds PostgreSQL's binaries on this machine, or installs them from conda-forge."""

import fcntl
import logging
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from glob import glob
from importlib.util import find_spec
from pathlib import Path

from pgtasks.embedded.account import Account
from pgtasks.errors import ConfigurationError

MIN_VERSION = 14
DEFAULT_VERSION = 18
VERSION_VARIABLE = "PGTASKS_POSTGRES_VERSION"

# Packagers keep the server's binaries off PATH.
_PACKAGE_DIRECTORY_PATTERNS = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
)

logger = logging.getLogger("pgtasks")


def get_requested_version(version: int | str | None) -> int | None:
    """Validate and return the major `version`, which defaults to PGTASKS_POSTGRES_VERSION."""
    text = str(os.environ.get(VERSION_VARIABLE, "") if version is None else version).strip()
    if not text:
        return None
    if not re.fullmatch(r"[0-9]{2}", text) or int(text) < MIN_VERSION:
        raise ConfigurationError(
            f"the PostgreSQL version must be a major version, {MIN_VERSION} or later, not {text!r}"
        )
    return int(text)


def find_binary_directory(version: int | None, account: Account) -> Path:
    """Return the directory of `initdb` and `postgres`, downloading them if none match `version`."""
    for directory in _list_local_directories():
        local_version = _read_major_version(directory, account)
        if local_version >= MIN_VERSION and version in (None, local_version):
            return directory
    return _install_postgres(version or DEFAULT_VERSION)


def _install_postgres(version: int) -> Path:
    """Download PostgreSQL into the cache unless it is there, and return its binary directory."""
    prefix = _get_cache_directory() / f"postgresql-{version}"
    prefix.mkdir(parents=True, exist_ok=True)
    for directory in (prefix.parent, prefix):
        directory.chmod(0o755)  # the server's account needs access, regardless of the umask
    with (prefix / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / ".complete").exists():
            _download_package(f"postgresql {version}.*", prefix)
            (prefix / ".complete").touch()
    return prefix / "bin"


def _get_cache_directory() -> Path:
    if os.geteuid() == 0:  # the server's account cannot read root's home directory
        return Path("/var/cache/pgtasks")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pgtasks"


def _download_package(spec: str, prefix: Path) -> None:
    if find_spec("rattler") is None:
        raise ConfigurationError(
            f"{spec} is not installed: install it, or install pgtasks with its `embedded` extra"
        )
    logger.warning("Downloading %s from conda-forge into %s", spec, prefix)
    # In a subprocess: the caller may be inside an event loop, or have a strict umask.
    script = Path(__file__).with_name("download.py")
    command = [sys.executable, "-P", str(script), spec, str(prefix)]
    result = subprocess.run(command, capture_output=True, text=True, umask=0o022)
    if result.returncode:
        reason = " ".join(result.stderr.split())
        raise ConfigurationError(f"cannot download {spec} from conda-forge: {reason}")


def _list_local_directories() -> Iterator[Path]:
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent
    if pg_config := shutil.which("pg_config"):
        result = subprocess.run([pg_config, "--bindir"], capture_output=True, text=True)
        if result.returncode == 0:
            yield Path(result.stdout.strip())
    for pattern in _PACKAGE_DIRECTORY_PATTERNS:
        yield from map(Path, sorted(glob(pattern), reverse=True))


def _read_major_version(directory: Path, account: Account) -> int:
    """Return the major version of the server in `directory`, or 0 if `account` cannot run it."""
    try:
        result = account.run([directory / "postgres", "--version"])
    except OSError:
        return 0
    version = re.search(r"\) (\d+)", result.stdout)
    return int(version[1]) if version and (directory / "initdb").exists() else 0
