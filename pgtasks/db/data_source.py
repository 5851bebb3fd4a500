"""`DataSource`: everything that opening a connection depends on."""

from collections.abc import Callable

import msgspec

from pgtasks.db.urls import build_conninfo
from pgtasks.errors import ConfigurationError, DatabaseUnavailable


class DataSource(msgspec.Struct, frozen=True):
    """A database and how to connect to it. `App` and `migrate` accept it as their URL.

    Attributes:
        url: A libpq connection string, or a function that returns a URL for each new connection.
        pooler: Whether `url` is a transaction pooler. `None` detects that on each connection.
        role: The role to assume with SET, because a pooler rejects `options=-c role=...`.
    """

    url: str | Callable[[], object]
    pooler: bool | None = None
    role: str | None = None

    def __repr__(self) -> str:
        return f"DataSource(pooler={self.pooler}, role={self.role!r})"  # `url` holds a password

    def build_conninfo(self) -> str:
        """Return the connection string for one new connection. A URL function may block."""
        if isinstance(self.url, str):
            return self.url
        try:
            url = self.url()
        except Exception as error:
            # A token service can have an outage too, which workers must outlast.
            raise DatabaseUnavailable(
                f"the URL function raised {type(error).__name__}: {error}"
            ) from error
        try:
            return build_conninfo(url)
        except ConfigurationError as error:
            raise ConfigurationError(f"the URL function's result is invalid: {error}") from None


def create_data_source(url: object, pooler: bool | None = None) -> DataSource:
    """Convert any value of `App(url=...)`. Raise `ConfigurationError` for an invalid URL."""
    if not isinstance(url, DataSource):
        url = DataSource(url if callable(url) else build_conninfo(url))
    return url if pooler is None else msgspec.structs.replace(url, pooler=pooler)
