import pytest

from pgtasks.db.session import Session

INSERT_TASKS = """
    INSERT INTO {schema}.tasks (
        name, queue, state, priority, args, args_size, attempt, reason, schedule, errors,
        run_at, created_at, updated_at, finished_at, keep_until
    )
    SELECT %(name)s, %(queue)s, state, %(priority)s, json_build_object('n', n), 10, %(attempt)s,
        coalesce(%(reason)s, CASE WHEN state > 'completed' THEN 'manual' END), %(schedule)s,
        CASE WHEN %(error)s::text IS NULL THEN '[]' ELSE jsonb_build_array(jsonb_build_object(
            'attempt', 1, 'reason', 'error', 'class', %(error)s::text, 'message', 'number ' || n
        )) END,
        CASE WHEN state <= 'retry' THEN now() + interval '1 h' ELSE at_time END,
        at_time, at_time,
        CASE WHEN state >= 'completed' THEN at_time END, at_time + %(retention)s::interval
    FROM generate_series(1, %(count)s) n,
    (SELECT %(state)s::{schema}.task_state, now() - %(age)s::interval) AS input(state, at_time)
    RETURNING id
"""


@pytest.fixture
def inspector(app):
    return app.inspector


@pytest.fixture
def seed(sql):
    """Inserts tasks in any state and of any age, and returns their ids."""

    def insert(count=1, state="pending", **overrides):
        defaults = {"name": "job", "queue": "default", "priority": 0, "attempt": 0, "age": "0"}
        unset = dict.fromkeys(["reason", "schedule", "error", "retention"])
        values = defaults | unset | overrides | {"count": count, "state": state}
        return [id for (id,) in sql(INSERT_TASKS, values)]

    return insert


@pytest.fixture
def list_task_ids(sql):
    return lambda: [id for (id,) in sql("SELECT id FROM {schema}.tasks ORDER BY id")]


@pytest.fixture
def divide(app):
    @app.task(name="divide", max_attempts=1)
    def divide(by: int) -> float:
        return 12 / by

    return divide


@pytest.fixture
def statements(app, monkeypatch):
    """The statements that the app's sessions run from now on."""
    app.db.check()
    executed, execute = [], Session._execute

    def record_statement(session, text, values=None):
        executed.append(text)
        return execute(session, text, values)

    monkeypatch.setattr(Session, "_execute", record_statement)
    return executed
