"""The `tasks` table as SQLAlchemy metadata, for your own queries and joins."""

from sqlalchemy import BigInteger, Boolean, Column, DateTime, Integer, MetaData, Table, Text
from sqlalchemy.dialects.postgresql import ARRAY, ENUM, JSON, JSONB

from pgtasks.db.urls import DEFAULT_SCHEMA, validate_schema_name
from pgtasks.model.task import State

_TIMESTAMP = DateTime(timezone=True)
_KEY = Text(collation="C")


def tasks_table(schema: str = DEFAULT_SCHEMA) -> Table:
    """Return the `tasks` table of `schema`, for reading. Only the migrations create it."""
    state = ENUM(*(state.value for state in State), name="task_state", schema=schema)
    return Table(
        "tasks",
        MetaData(schema=validate_schema_name(schema)),
        Column("id", BigInteger, primary_key=True),
        Column("run_at", _TIMESTAMP, nullable=False),
        Column("created_at", _TIMESTAMP, nullable=False),
        Column("updated_at", _TIMESTAMP, nullable=False),
        Column("state", state, nullable=False),
        Column("priority", Integer, nullable=False),
        Column("attempt", Integer, nullable=False),
        Column("deliveries", Integer, nullable=False),
        Column("args_size", Integer, nullable=False),
        Column("max_attempts", Integer),
        Column("queue", _KEY, nullable=False),
        Column("name", _KEY, nullable=False),
        Column("args", JSON, nullable=False),
        Column("errors", JSONB, nullable=False),
        Column("token", BigInteger),
        Column("worker_id", BigInteger),
        Column("started_at", _TIMESTAMP),
        Column("finished_at", _TIMESTAMP),
        Column("result", JSON),
        Column("options", Text),
        Column("metadata", JSON),
        Column("saved_state", JSON),
        Column("progress", JSON),
        Column("reason", Text),
        Column("defers", Integer),
        Column("suspect", Boolean),
        Column("cancelling", Boolean),
        Column("deadline", _TIMESTAMP),
        Column("start_deadline", _TIMESTAMP),
        Column("burst_started_at", _TIMESTAMP),
        Column("keep_until", _TIMESTAMP),
        Column("unique_key", _KEY),
        Column("gates", ARRAY(_KEY)),
        Column("waits_for", _KEY),
        Column("parent_id", BigInteger),
        Column("family_id", BigInteger),
        Column("awaiting", Integer),
        Column("schedule", _KEY),
        Column("scheduled_for", _TIMESTAMP),
        Column("fair_key", _KEY),
        Column("costs", ARRAY(Integer)),
        Column("is_watched", Boolean),
        Column("has_compensations", Boolean),
    )
