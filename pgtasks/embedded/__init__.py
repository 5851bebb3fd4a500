"""A private PostgreSQL for the demo, for development and for tests."""

from pgtasks.embedded.server import EmbeddedPostgres

__all__ = ["EmbeddedPostgres"]
