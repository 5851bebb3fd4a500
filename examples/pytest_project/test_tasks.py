from datetime import timedelta

import pytest
from tasks import add, app, outbox, welcome

from pgtasks.testing import advance, context, drain, enqueued


@pytest.fixture(autouse=True)
def clear_outbox():
    outbox.clear()


def test_add(pgtasks_db):
    handle = add.enqueue(2, 3)
    drain(app)
    assert handle.result() == 5


def test_welcome_goes_to_the_mail_queue(pgtasks_db):
    welcome.enqueue("a@example.com")
    assert [(task.queue, task.args) for task in enqueued(app)] == [
        ("mail", {"address": "a@example.com"})
    ]


def test_the_second_mail_waits_three_days(pgtasks_db):
    welcome.enqueue("a@example.com")
    drain(app, skip_waits=False)
    assert len(outbox) == 1
    advance(app, timedelta(days=3))
    drain(app, skip_waits=False)
    assert len(outbox) == 2


def test_an_invalid_address_fails():
    with context(), pytest.raises(ValueError, match="nobody"):
        welcome("nobody")
