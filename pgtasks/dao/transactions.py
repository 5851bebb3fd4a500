"""The state of a caller's transaction, as the server reports it."""

import msgspec

from pgtasks.db.statement import SCHEMA_NAME, QueryExecutor, QueryGenerator, Statement

_CURRENT_ID = t"pg_current_xact_id_if_assigned()::text"

# Reads only the catalog, so it cannot fail in a database that lacks the schema.
_SELECT_WRITE_POSITION = Statement(t"""
    SELECT {_CURRENT_ID}, CASE WHEN current_setting('track_counts')::boolean THEN (
        SELECT sum(
            pg_stat_get_xact_tuples_inserted(oid) + pg_stat_get_xact_tuples_updated(oid)
                + pg_stat_get_xact_tuples_deleted(oid)
        )::bigint
        FROM pg_catalog.pg_class WHERE relkind = 'r'
    ) END
    WHERE {_CURRENT_ID} IS NOT NULL AND EXISTS (
        SELECT FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
        WHERE n.nspname = {SCHEMA_NAME} AND c.relname = 'steps'
    )
""")

_SELECT_CURRENT_ID = Statement(t"SELECT {_CURRENT_ID}")

_SELECT_STATUS = Statement(t"""
    SELECT CASE WHEN $id::text = {_CURRENT_ID} THEN 'current'
        ELSE pg_xact_status($id::text::xid8) END
""")


class WritePosition(msgspec.Struct, frozen=True):
    """A transaction's id, and a counter that grows with each row that it writes.

    `row_count` is None if the server has `track_counts` off.
    """

    transaction_id: str
    row_count: int | None


def generate_write_position_queries() -> QueryGenerator[WritePosition | None]:
    """Return None unless the transaction has written, in a database that has pgtasks' schema."""
    rows = yield _SELECT_WRITE_POSITION, {}
    return WritePosition(*rows[0]) if rows else None


def generate_transaction_id_queries() -> QueryGenerator[str | None]:
    """Return the transaction's id, or None if it has not written."""
    rows = yield _SELECT_CURRENT_ID, {}
    transaction_id: str | None = rows[0][0]
    return transaction_id


def select_transaction_status(db: QueryExecutor, transaction_id: str) -> str:
    """Return "committed", "aborted", "in progress", or "current" if `db` itself is in it."""
    status: str = db.run(_SELECT_STATUS, id=transaction_id)[0][0]
    return status
