"""A worker with one slot that skips every wait."""

import asyncio
import time
from functools import partial
from typing import TypedDict

from pgtasks.app import App
from pgtasks.dao.tasks.read import select_task_info
from pgtasks.dao.testing import (
    advance_time,
    count_unfinished_tasks,
    select_next_timeout,
    select_next_wait_times,
)
from pgtasks.dao.workers import delete_worker
from pgtasks.errors import ChildFailed, PgtasksError, TaskFailed
from pgtasks.model.attempt import NEVER, ClaimedTask
from pgtasks.model.control_flow import Suspend
from pgtasks.model.outcomes import Outcome, Spawned
from pgtasks.model.task import Reason, State, TaskInfo
from pgtasks.runtime.executor import capture_context, enter_lifespans
from pgtasks.runtime.heartbeat import renew_holders
from pgtasks.runtime.maintenance import Maintenance, Role
from pgtasks.runtime.session import WorkerSession
from pgtasks.runtime.settings import Queues, WorkerSettings
from pgtasks.testing.threads import Blocking
from pgtasks.validation import validate_boolean, validate_integer

# A key that admits nothing in this many checks is blocked by something other than time.
_MAX_IDLE_ADMISSION_CHECKS = 5
# Long enough that a breakpoint in a handler does not end the lease.
_LEASE_SECONDS = 24 * 3600


class DrainOptions(TypedDict, total=False):
    """The options of `drain` and `adrain`."""

    queues: Queues
    skip_waits: bool
    skip_timeouts: bool
    raise_errors: bool
    limit: int
    lifespans: bool


class Drain:
    """One call of `drain` or `adrain`."""

    def __init__(
        self,
        app: App,
        queues: Queues = None,
        skip_waits: bool = True,
        raise_errors: bool = True,
        limit: int = 1000,
        skip_timeouts: bool = False,
        lifespans: bool = True,
    ) -> None:
        self._app = app
        self._lifespans = app.lifespans if validate_boolean(lifespans, "lifespans") else []
        self._settings = WorkerSettings.parse(queues, concurrency=1, lease=_LEASE_SECONDS)
        self._skip_waits = validate_boolean(skip_waits, "skip_waits")
        self._skip_timeouts = validate_boolean(skip_timeouts, "skip_timeouts")
        self._raise_errors = validate_boolean(raise_errors, "raise_errors")
        self._limit = validate_integer(limit, "limit")
        # The latest exception of each task. The database has only its text.
        self._errors: dict[int, BaseException] = {}
        # In the order of their last deliveries.
        self._delivered_ids: dict[int, None] = {}

    async def run(self, run_blocking: Blocking) -> list[TaskInfo]:
        """Run tasks until none is left. `run_blocking` runs a function on the test's thread."""
        async with enter_lifespans(self._lifespans) as worker_scope:
            remaining = self._limit + await run_blocking(self._register)
            self._session.executor.loop = asyncio.get_running_loop()
            self._session.executor.worker_scope = worker_scope
            while task := await run_blocking(self._claim_next_task):
                for item in task.get_items():
                    self._errors.pop(item.id, None)
                if await run_blocking(partial(self._session.start_attempt, task, time.monotonic())):
                    task.outcome = await self._run_handler(task, run_blocking)
                await run_blocking(partial(self._store_outcome, task))
                if isinstance(task.outcome, Spawned):
                    # A gather counts as one child, whatever its size.
                    remaining += max(len(task.outcome.children) - 1, 0)
                if (remaining := remaining - 1) < 0:
                    await run_blocking(self._unregister)
                    raise PgtasksError(
                        f"drain has made over {self._limit} extra deliveries, the last of "
                        f"{task.name}: if that is no endless loop, raise limit="
                    ) from self._errors.get(task.id)
        infos = await run_blocking(self._unregister)
        for info in infos:
            if self._raise_errors and info.state == State.ARCHIVED and info.parent_id is None:
                raise self._get_exception(info)
        return infos

    def _register(self) -> int:
        """Return the number of unfinished tasks."""
        self._session = session = WorkerSession(self._app, self._app.db, self._settings)
        self._maintenance = Maintenance(session, Role.TEST)
        session.executor.on_error = lambda task, error: self._errors.update({task.id: error})
        renew_holders(session.db, [session])
        return count_unfinished_tasks(session.db)

    def _unregister(self) -> list[TaskInfo]:
        db = self._session.db
        delete_worker(db, self._session.id)
        return [info for id in self._delivered_ids if (info := select_task_info(db, id))]

    def _claim_next_task(self) -> ClaimedTask | None:
        session, idle_check_count = self._session, 0
        while True:
            self._maintenance.run_until_idle()
            if session.claim_policy.scan_queues() and (tasks := session.claim_tasks(1)):
                return tasks[0]
            if self._maintenance.run_periodic_jobs(force=True):
                continue
            if not self._skip_waits:
                return None
            delay, admission_delay = select_next_wait_times(session.db)
            if admission_delay is not None and (delay is None or admission_delay < delay):
                idle_check_count += 1
                delay = admission_delay if idle_check_count <= _MAX_IDLE_ADMISSION_CHECKS else delay
            # A timeout that precedes a skipped delay must pass first.
            timeout = select_next_timeout(session.db)
            if timeout is not None and (self._skip_timeouts if delay is None else timeout < delay):
                delay = timeout
            if delay is None:
                return None
            advance_time(session.db, max(delay, 0), schedules=False)

    async def _run_handler(self, task: ClaimedTask, run_blocking: Blocking) -> Outcome:
        executor = self._session.executor
        if not self._app.handlers[task.name].is_async:
            return await run_blocking(lambda: capture_context()().run(executor.run, task))
        running = asyncio.create_task(executor.arun(task), context=capture_context()())
        while not (running.done() or (reason := task.get_stop_reason(time.monotonic()))):
            timeout = None if task.stop_at == NEVER else task.stop_at - time.monotonic()
            await asyncio.wait([running], timeout=timeout)
        if not running.done():
            task.stop_reason = reason
            running.cancel()
        return await running

    def _store_outcome(self, task: ClaimedTask) -> None:
        for item in task.get_items():
            self._delivered_ids.pop(item.id, None)
            self._delivered_ids[item.id] = None
        error = next(filter(None, (self._errors.get(item.id) for item in task.get_items())), None)
        try:
            self._session.store_outcome(task)
        except Exception:
            # A failed statement in the handler has aborted the test's transaction.
            if isinstance(error, Exception):
                raise error from error.__cause__
            raise
        # Ctrl-C and `pytest.fail` are meant for the test, and are not retried.
        if error and not isinstance(error, Exception | Suspend | BaseExceptionGroup):
            self._unregister()
            raise error

    def _get_exception(self, info: TaskInfo) -> BaseException:
        error = self._errors.get(info.id)
        if error is None or info.reason in (Reason.MAX_DEFERS, Reason.EXPIRED):
            return TaskFailed(info.id, info.name, info.state, info.reason or "", info.errors)
        cause: BaseException | None = error
        while isinstance(cause, ChildFailed) and cause.__cause__ is None:
            cause.__cause__ = self._errors.get(cause.id)
            cause = cause.__cause__
        error.add_note(f"task {info.id} ({info.name}) was archived after attempt {info.attempt}")
        return error
