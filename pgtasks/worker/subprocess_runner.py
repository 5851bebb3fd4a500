"""Assigns isolated tasks to subprocesses. A task holds its slot meanwhile, but no thread."""

import logging
from collections.abc import Callable
from functools import partial
from time import monotonic

from pgtasks.dao.workers import mark_unstarted
from pgtasks.db.session import get_sqlstate
from pgtasks.errors import DatabaseUnavailable
from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.outcomes import Outcome
from pgtasks.model.task import Reason
from pgtasks.runtime.classification import Failure
from pgtasks.runtime.service import Service
from pgtasks.runtime.session import WorkerSession
from pgtasks.worker.slots import Slot, Slots
from pgtasks.worker.subprocess_pool import SubprocessPool, TaskSubprocess

logger = logging.getLogger("pgtasks")

# A task that finds no subprocess for this long is released, so that a cancellation can end it.
_MAX_WAIT_SECONDS = 10


class SubprocessRunner(Service):
    """While a task waits for a subprocess, its row is marked as unstarted.

    The attempt is then refunded even if the whole worker dies.
    """

    name = "isolator"

    def __init__(
        self,
        session: WorkerSession,
        slots: Slots,
        app_spec: str | None,
        *,
        may_claim: Callable[[float], bool],
        resume_slot: Callable[[Slot], None],
    ) -> None:
        super().__init__()
        self._session = session
        self._slots = slots
        self._may_claim = may_claim
        self._resume_slot = resume_slot
        self._pool = SubprocessPool(session.executor, session.settings, app_spec, self.wake)
        self._waiting: dict[ClaimedTask, Slot] = {}
        # The tasks that need a new subprocess, and whether their row may be marked.
        self._marks: dict[ClaimedTask, bool] = {}

    def submit_slot(self, slot: Slot, task: ClaimedTask) -> None:
        """Run `task` in a subprocess, then pass `slot` to `resume_slot`."""
        self._waiting[task] = slot
        self.wake()

    def kill_process(self, task: ClaimedTask) -> None:
        """Kill the subprocess in which `task` runs."""
        for process in list(self._pool.processes):
            if task.id in process.tasks:
                process.kill()

    def close(self) -> None:
        """Stop the thread, and close every subprocess."""
        self.stop()
        self.join(1)
        self._pool.close()

    def run_once(self) -> float:
        """Start the waiting tasks that have a subprocess, and start subprocesses for the rest."""
        pool = self._pool
        for task in list(self._waiting):
            now = monotonic()
            if not self._may_claim(now):
                self._release_task(task)
            elif process := pool.find_process(task):
                self._start_task(task, process)
            elif (now - task.received_at > _MAX_WAIT_SECONDS and not pool.is_starting) or (
                task not in self._marks and not self._set_mark(task, True)
            ):
                self._release_task(task)
        for task, error in pool.start_processes(
            [t for t in list(self._waiting) if t in self._marks]
        ).items():
            if task in self._waiting and self._confirm_claim(task):
                task.outcome = self._session.executor.build_outcome(
                    task, Failure(Reason.ERROR, error)
                )
                self._slots.submit_outcome(task)
                self._resume_slot(self._waiting.pop(task))
        pool.close_idle_processes(is_draining=self._slots.is_closed)
        for process in pool.processes if self._session.executor.stopping else ():
            process.send_shutdown_notice()
        return 0.1 if pool.processes or pool.is_starting or self._waiting else 60

    def _start_task(self, task: ClaimedTask, process: TaskSubprocess) -> None:
        if not self._confirm_claim(task):
            return
        slot = self._waiting.pop(task)
        slot.interrupt = process.stop_task
        if self._slots.start_task(slot, task):
            process.run_task(
                task, self._pool.get_max_group_size(task), partial(self._end_task, slot, task)
            )
        else:
            self._resume_slot(slot)

    def _end_task(self, slot: Slot, task: ClaimedTask, outcome: Outcome) -> None:
        self._slots.end_task(slot, task, outcome)
        self._resume_slot(slot)

    def _confirm_claim(self, task: ClaimedTask) -> bool:
        """Remove the mark of a task that has waited. If the claim is gone, release the task."""
        if not self._marks.get(task):
            self._marks.pop(task, None)
            return True
        if not self._set_mark(task, False):
            self._release_task(task)
            return False
        # The claim is confirmed as of now, so the wait does not count toward its age.
        wait_seconds = monotonic() - task.received_at
        task.claimed_at += wait_seconds
        task.received_at += wait_seconds
        return True

    def _release_task(self, task: ClaimedTask) -> None:
        if self._marks.pop(task, False):
            self._set_mark(task, False)
        self._slots.release_task(task)
        self._resume_slot(self._waiting.pop(task))

    def _set_mark(self, task: ClaimedTask, is_unstarted: bool) -> bool:
        """After an error the row may stay marked, and is then released as an untracked claim."""
        if is_unstarted:
            self._marks[task] = True
        else:
            self._marks.pop(task, None)
        try:
            items = task.get_items()
            return len(mark_unstarted(self._session.db, items, is_unstarted)) == len(items)
        except Exception as error:
            if is_unstarted and get_sqlstate(error) and not isinstance(error, DatabaseUnavailable):
                # The server refused the mark. Releasing the task would only repeat that.
                self._marks[task] = False
                return True
            logger.warning("%s #%d is released: %s", task.name, task.id, error)
            return False
