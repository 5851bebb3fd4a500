import os
import threading

import pytest

import pgtasks
from pgtasks.errors import InvalidOption, WorkerNotFound
from tests.support.waiting import wait_until


def test_a_worker_is_listed_with_its_tasks_and_can_be_scaled_and_quieted(app, inspector):
    release = threading.Event()

    @app.task
    def blocking_task():
        release.wait(60)

    with app.worker("default", concurrency=1):
        try:
            first = blocking_task.enqueue()
            wait_until(lambda: first.info().state == "active")
            [worker] = inspector.workers()
            assert (worker.pid, worker.queues, worker.status) == (
                os.getpid(),
                ["default"],
                "running",
            )
            assert [task.id for task in worker.running] == [first.id]
            inspector.scale(worker.id, 2)
            blocking_task.enqueue()
            wait_until(lambda: len(inspector.workers()[0].running) == 2)
            inspector.quiet(worker)
            assert inspector.workers()[0].status == "quiet"
        finally:
            release.set()


def test_invalid_worker_updates_are_rejected(inspector):
    with pytest.raises(WorkerNotFound):
        inspector.quiet(7)
    with pytest.raises(InvalidOption, match="concurrency"):
        inspector.scale(7, 0)


def test_maintain_needs_only_a_url_and_fires_no_schedule(url, schema, divide, seed, sql):
    [due] = seed(1, "scheduled")
    lost = divide.enqueue(1)
    sql("UPDATE {schema}.tasks SET run_at = now() WHERE id = %s", [due])
    sql(
        "UPDATE {schema}.tasks SET state = 'active', token = 1, worker_id = 1, attempt = 1, "
        "deliveries = 1, started_at = now() WHERE id = %s",
        [lost.id],
    )
    url_only_app = pgtasks.App(url, schema=schema)
    url_only_app.inspector.put_schedule("often", url_only_app.call("divide", by=1), every=1)
    url_only_app.inspector.maintain()
    tasks = {task.id: (task.state, task.reason) for task in url_only_app.inspector.tasks()}
    url_only_app.close()
    assert tasks == {due: ("pending", None), lost.id: ("archived", "lost")}


def test_maintain_prunes_only_by_a_retention_that_it_knows(app, seed, list_task_ids, sql):
    retained_ids = seed(1, "completed", age="2 days") + seed(1, "archived", age="91 days")
    [expired_id] = seed(1, "completed")
    sql("UPDATE {schema}.tasks SET keep_until = now() WHERE id = %s", [expired_id])
    app.inspector.maintain()
    assert list_task_ids() == retained_ids

    app.task(name="job")(lambda: None)
    app.inspector.maintain()
    assert list_task_ids() == []
