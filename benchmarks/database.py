"""A benchmark database, and the server's statistics about it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import psycopg
from sqlalchemy import make_url

SETTINGS = {
    "fsync": "on",
    "synchronous_commit": "on",
    "full_page_writes": "on",
    "shared_buffers": "512MB",
    "max_wal_size": "4GB",
    "max_connections": "200",
    "shared_preload_libraries": "pg_stat_statements",
}
FROM_STATEMENTS = """
    FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat_statements%'
    AND dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


class Database:
    def __init__(self, url: str) -> None:
        self.url = url
        self.connection = psycopg.connect(url, autocommit=True, prepare_threshold=None)
        self.execute("SET jit = off")

    def execute(self, statement: str) -> psycopg.Cursor[Any]:
        return self.connection.execute(statement.encode())

    def fetch_value(self, query: str) -> Any:
        return self.execute(query).fetchall()[0][0]

    @contextmanager
    def create_database(self, name: str) -> Iterator[Database]:
        """Create a database on the same server, and drop it on exit."""
        self.execute(f"CREATE DATABASE {name}")
        database = Database(make_url(self.url).set(database=name).render_as_string(False))
        try:
            database.execute("CREATE EXTENSION pg_stat_statements")
            yield database
        finally:
            database.connection.close()
            self.execute(f"DROP DATABASE {name} WITH (FORCE)")

    @contextmanager
    def hold_snapshot(self) -> Iterator[None]:
        with psycopg.connect(self.url) as connection:
            connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            connection.execute("SELECT 1")
            yield

    def get_wal_bytes(self) -> int:
        return int(self.fetch_value("SELECT pg_current_wal_insert_lsn() - '0/0'"))

    def get_cpu_seconds(self) -> float:
        """Return the CPU time of the server and its past and present backends, except this one."""
        own_backend = psutil.Process(self.connection.info.backend_pid)
        server = psutil.Process(own_backend.ppid())
        total = sum(server.cpu_times()[:4])
        for backend in set(server.children()) - {own_backend}:
            with suppress(psutil.NoSuchProcess):
                total += sum(backend.cpu_times()[:2])
        return float(total)

    def reset_statements(self) -> None:
        self.execute("SELECT pg_stat_statements_reset()")

    def count_statements(self) -> int:
        return int(self.fetch_value(f"SELECT coalesce(sum(calls), 0) {FROM_STATEMENTS}"))

    def format_statement_profile(self) -> str:
        rows = self.execute(
            "SELECT total_exec_time, calls, rows, shared_blks_hit + shared_blks_read, query"
            f" {FROM_STATEMENTS} ORDER BY 1 DESC LIMIT 15"
        )
        line = "-- {:,.0f} ms, {:,} calls, {:,} rows, {:,} buffers\n{}\n\n"
        return "".join(line.format(*row) for row in rows)
