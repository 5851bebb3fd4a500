"""Testing tasks, on real PostgreSQL and the real executor.

Given a connection, or an app that supplies one, these see its uncommitted tasks, and all that they
write rolls back with it. The `a` forms are for async tests and async connections.
"""

import functools
from collections.abc import Callable
from typing import Any, Unpack

from pgtasks.app import App
from pgtasks.dao.tasks.read import select_task_info
from pgtasks.dao.testing import advance_time
from pgtasks.inspector.filters import Filter
from pgtasks.model.task import WAITING_STATES, TaskInfo
from pgtasks.runtime.maintenance import Maintenance, Role
from pgtasks.runtime.session import WorkerSession
from pgtasks.runtime.settings import WorkerSettings
from pgtasks.testing.direct import context
from pgtasks.testing.draining import Drain, DrainOptions
from pgtasks.testing.threads import Job, run_async, run_sync
from pgtasks.validation import Duration, convert_to_seconds

__all__ = ["aadvance", "adrain", "advance", "aenqueued", "context", "drain", "enqueued"]


def enqueued(app: App, connection: Any = None, **filter: Unpack[Filter]) -> list[TaskInfo]:
    """Return the tasks that match, oldest first. Without a `state`, those that wait to run."""
    return run_sync(app, connection, _build_job(_list_enqueued, app, filter))


async def aenqueued(app: App, connection: Any = None, **filter: Unpack[Filter]) -> list[TaskInfo]:
    """The async form of `enqueued`."""
    return await run_async(app, connection, _build_job(_list_enqueued, app, filter))


def drain(app: App, connection: Any = None, **options: Unpack[DrainOptions]) -> list[TaskInfo]:
    """Run the app's tasks one by one until none is left, skipping every wait.

    Returns the tasks that ran, in the order of their last deliveries. If one ended up archived,
    raises its exception instead, unless it has a parent. A task that waits for a signal stays
    blocked: its timeout passes only with `skip_timeouts=True`, or within a longer skipped delay.
    """
    return run_sync(app, connection, Drain(app, **options).run)


async def adrain(
    app: App, connection: Any = None, **options: Unpack[DrainOptions]
) -> list[TaskInfo]:
    """The async form of `drain`."""
    return await run_async(app, connection, Drain(app, **options).run)


def advance(app: App, duration: Duration, connection: Any = None) -> None:
    """Advance the time of delays, deadlines, keys, rates and stored schedules. Run no task."""
    run_sync(
        app,
        connection,
        _build_job(_advance_clock, app, convert_to_seconds(duration, "the duration")),
    )


async def aadvance(app: App, duration: Duration, connection: Any = None) -> None:
    """The async form of `advance`."""
    await run_async(
        app,
        connection,
        _build_job(_advance_clock, app, convert_to_seconds(duration, "the duration")),
    )


def _list_enqueued(app: App, filter: Filter) -> list[TaskInfo]:
    if filter.get("state") is None:
        filter["state"] = WAITING_STATES
    page = app.inspector.tasks(**filter)
    listed = list(page)
    while page.next_cursor:
        page = app.inspector.tasks(cursor=page.next_cursor, **filter)
        listed += page
    # A listing leaves out large arguments.
    return [info for task in reversed(listed) if (info := select_task_info(app.db, task.id))]


def _advance_clock(app: App, duration: float) -> None:
    advance_time(app.db, duration, schedules=True)
    Maintenance(WorkerSession(app, app.db, WorkerSettings()), Role.TEST).run_until_idle()


def _build_job[T](function: Callable[..., T], *args: Any) -> Job[T]:
    return lambda blocking: blocking(functools.partial(function, *args))
