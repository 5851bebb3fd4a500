"""Helpers for tests that use a dedicated database."""

import os
import subprocess
import sys

import psycopg


def query_column(url, statement, parameters=None):
    """Execute `statement` in autocommit, and return the first column of its rows."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return [row[0] for row in cursor] if cursor.description is not None else []


def list_schemas(url):
    return query_column(
        url,
        "SELECT nspname FROM pg_namespace"
        " WHERE nspname !~ '^(pg_|information_schema$|public$)' ORDER BY 1",
    )


def run_alembic(directory, url, *arguments):
    """Run the `alembic` command in `directory`, and return its standard output."""
    process = subprocess.run(
        [sys.executable, "-m", "alembic", *arguments],
        cwd=directory,
        env=os.environ | {"DATABASE_URL": url},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout
