"""Chooses the connection on which a SQLAlchemy session writes."""

from typing import Any

lazy from sqlalchemy import insert, table
lazy from sqlalchemy.exc import UnboundExecutionError
lazy from sqlalchemy.orm import Session

from pgtasks.errors import UnsupportedConnection

_FIX = (
    "pass the connection that holds your transaction, such as "
    "session.connection(bind_arguments={'mapper': YourModel}), or {'shard_id': ...} for a shard"
)


def get_writer_connection(session: Any, schema: str) -> Any:
    """Return the `Connection` for an INSERT into `schema`, or raise `UnsupportedConnection`."""
    has_routing = session.__class__.get_bind is not Session.get_bind
    if not has_routing and session.bind is not None and not session.binds:
        return session.connection()
    try:
        bind = _get_insert_bind(session, schema)
    except Exception as error:
        raise UnsupportedConnection(
            f"{session.__class__.__name__}.get_bind() names no engine for the tasks table: {_FIX}"
        ) from error
    connection = session.connection(bind_arguments={"bind": bind})
    if _is_autocommit(connection) and _may_write_elsewhere(session, bind):
        raise UnsupportedConnection(
            "the session's engine for the tasks table is in autocommit mode, so a task would "
            f"survive the rollback of its other engines: {_FIX}"
        )
    return connection


def _is_autocommit(connection: Any) -> bool:
    return bool(getattr(connection.connection.dbapi_connection, "autocommit", False))


def _may_write_elsewhere(session: Any, bind: Any) -> bool:
    connections = (entry[0] for entry in session.get_transaction()._connections.values())
    has_other_binds = any(other is not bind for other in session.binds.values())
    return has_other_binds or not all(map(_is_autocommit, connections))


def _get_insert_bind(session: Any, schema: str) -> Any:
    # A custom `get_bind` recognizes an INSERT by `_flushing`, and others by the clause.
    was_flushing, session._flushing = session._flushing, True
    try:
        return session.get_bind(mapper=None, clause=insert(table("tasks", schema=schema)))
    except UnboundExecutionError:
        if len(binds := set(session.binds.values())) == 1:
            return binds.pop()
        raise
    finally:
        session._flushing = was_flushing
