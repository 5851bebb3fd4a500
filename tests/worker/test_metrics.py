from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.events import Event
from pgtasks.worker.metrics import BUCKETS, MetricsAccumulator


def build_ended_task(seconds, name="job"):
    return ClaimedTask(1, 1, name, "mail", "{}", ended_at=seconds)


def test_a_value_counts_in_each_bucket_that_holds_it():
    metrics = MetricsAccumulator()
    metrics.record_batch(
        [
            build_ended_task(20),
            build_ended_task(1),
            build_ended_task(99_999),
            build_ended_task(5, "other"),
        ],
        [],
    )
    run = metrics.copy_all()["mail", "job"].run
    counts = dict(zip(BUCKETS, run.counts, strict=True))
    assert [counts[bound] for bound in (0.25, 1, 10, 30, 7200, float("inf"))] == [0, 1, 1, 2, 2, 3]
    assert run.total == 100_020


def test_two_events_of_one_run_are_timed_once():
    metrics = MetricsAccumulator()
    metrics.record_batch(
        [], [Event(kind, 1, "job", "mail", 1, 0.5, 2.0) for kind in ("rescued", "archived")]
    )
    task_metrics = metrics.copy_all()["mail", "job"]
    assert task_metrics.events == {"rescued": 1, "archived": 1}
    assert (task_metrics.wait.total, task_metrics.run.total) == (0.5, 2.0)


def test_totals_popped_from_one_accumulator_add_up_in_another():
    process, supervisor = MetricsAccumulator(), MetricsAccumulator()
    for _ in range(3):
        process.record_batch([build_ended_task(1), build_ended_task(2)], [])
        supervisor.add(process.pop_all())
    task_metrics = supervisor.copy_all()["mail", "job"]
    assert (task_metrics.events["completed"], task_metrics.run.total) == (6, 9)
