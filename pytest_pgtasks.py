"""The pytest plugin.

pytest loads it for every project in the environment, so it is outside the package and imports
pgtasks inside the fixtures. pytest's scan of the module would resolve a `lazy` import at once.
"""

import os
from collections.abc import Iterator

import pytest


@pytest.fixture(scope="session")
def pgtasks_server() -> Iterator[str]:
    """The URL of the PostgreSQL server on which `pgtasks_db` creates databases.

    This is PGTASKS_TEST_URL if that is set, or else an embedded server that runs until the session
    ends. Override the fixture to use another server.
    """
    if url := os.environ.get("PGTASKS_TEST_URL", "").strip():
        yield url
        return

    from pgtasks.embedded import EmbeddedPostgres

    with EmbeddedPostgres(settings={"fsync": "off"}) as server:
        yield server.url


@pytest.fixture
def pgtasks_db(pgtasks_server: str) -> Iterator[str]:
    """The URL of a new, migrated database, which is dropped after the test.

    Every `App` uses this database during the test, whatever URL it was configured with.
    """
    from pgtasks.testing.databases import isolated_database

    with isolated_database(pgtasks_server) as url:
        yield url
