"""${message}"""

from collections.abc import Callable

revision = "${up_revision}"
down_revision = "${down_revision}"

# `{schema}` is the quoted schema name, and `{channel}` the same name as a string literal.
UPGRADE: list[str] = []

DOWNGRADE: list[str] = []


def upgrade(run: Callable[[list[str]], None]) -> None:
    run(UPGRADE)


def downgrade(run: Callable[[list[str]], None]) -> None:
    run(DOWNGRADE)
