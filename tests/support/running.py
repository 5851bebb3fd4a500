"""Running tasks on a worker in the test's own process."""

from tests.support.waiting import wait_until


def run_burst_worker(app, queues=None, **options):
    """Run a worker until nothing is due."""
    app.worker(queues, burst=True, **options).run()


def run_until_finished(app, handle, **options):
    """Run a worker until the task is in a final state, and return its row."""
    with app.worker(**options):
        wait_until(lambda: handle.info().finished)
    return handle.info()
