import threading
import time

from pgtasks.model.attempt import StopReason
from pgtasks.model.outcomes import NO_RESULT
from pgtasks.runtime.session import WorkerSession
from pgtasks.runtime.settings import WorkerSettings
from pgtasks.worker.shared_state import SharedState
from pgtasks.worker.slots import InFlightTasks, Slot, Slots


def test_a_stop_that_races_the_end_of_its_handler_marks_no_other_task(app):
    @app.task
    def do_nothing() -> None: ...

    class SlowSharedState(SharedState):
        def write_stop_time(self, task):
            """The handler ends, and the next task needs its entry, just before the write."""
            slots.end_task(slot, first, NO_RESULT)
            reuse_thread.start()
            reuse_thread.join(0.1)
            super().write_stop_time(task)

    def start_task(task):
        task.received_at = time.monotonic()
        in_flight.add([task])
        slot = Slot(shared)
        assert slots.start_task(slot, task)
        return slot

    def reuse_entry():
        in_flight.remove([first])
        start_task(second)

    def ignore(*_): ...

    app.enqueue_many([do_nothing.bind()] * 2)
    session, shared = WorkerSession(app, app.db, WorkerSettings()), SlowSharedState(30)
    first, second = session.claim_policy.claim(2)
    in_flight, reuse_thread = InFlightTasks(shared), threading.Thread(target=reuse_entry)
    slots = Slots(session, shared, on_acquire=ignore, on_release=ignore, on_outcome=ignore)
    slot = start_task(first)
    slots.stop_task(slot, first, StopReason.CANCELLED)
    reuse_thread.join()

    assert second.entry_index == first.entry_index
    assert dict(shared.read_entries()) == {second.id: (second.stop_at, StopReason.TIMEOUT, False)}
