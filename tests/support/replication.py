"""A streaming standby of an embedded server."""

import shutil
import subprocess

import psycopg

from pgtasks.embedded import EmbeddedPostgres
from pgtasks.embedded.account import Account


def run_standby(primary, **settings):
    """Return a standby of `primary`, which a `with` block starts and stops."""
    standby = EmbeddedPostgres(settings=primary.settings | settings)
    options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
    subprocess.run(
        [primary.get_binary_path("pg_basebackup"), "-d", primary.url, "-D", standby.data, *options],
        check=True,
    )
    shutil.copy(primary.directory / "password", standby.directory)
    account = Account()
    for path in standby.data.rglob("*"):
        account.change_owner(path)
    return standby


def promote_standby(standby):
    """Promote `standby`, and wait until it accepts writes."""
    with psycopg.connect(standby.url, autocommit=True) as connection:
        assert connection.execute("SELECT pg_promote()").fetchone() == (True,)
