from contextlib import suppress

from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import connection, transaction
from django.test import TestCase, TransactionTestCase, override_settings
from shop.models import Invoice, Order
from shop.tasks import write_invoice

from pgtasks.django import app
from pgtasks.testing import adrain, aenqueued, drain, enqueued
from project_app.tasks import (
    create_order,
    create_order_async,
    create_order_in_step,
    create_orders,
    roll_back_completion,
    violate_constraint_once,
    wrap_integrity_error,
)
from tests.support.waiting import wait_until


def query_value(statement, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters)
        return cursor.fetchone()[0]


def count_other_connections():
    return query_value(
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
        "AND pid <> pg_backend_pid() AND backend_type = 'client backend' "
        "AND application_name <> 'pgtasks'"
    )


class TestTransactionTests(TestCase):
    def test_handles_see_the_uncommitted_task(self):
        handle = create_order_async.enqueue("lamp")
        drain(app)
        assert handle.result() == Order.objects.count() == 1

    def test_a_batch_completes_in_the_transaction_of_its_rows(self):
        handles = [create_orders.enqueue(item) for item in ("lamp", "desk")]
        drain(app)
        assert [Order.objects.get(id=h.result()).item for h in handles] == ["lamp", "desk"]

    async def test_the_async_forms_share_the_transaction(self):
        await create_order.aenqueue("desk")
        await create_order_async.aenqueue("lamp")
        assert len(await aenqueued(app)) == 2
        assert (await adrain(app))[-1].result == 2

    def test_a_failed_statement_fails_only_the_attempt(self):
        violate_constraint_once.enqueue()
        [task] = drain(app)
        assert [error.class_name for error in task.errors] == ["IntegrityError"]
        assert Order.objects.get().item == "second try"

    def test_a_wrapped_database_error_fails_only_the_attempt(self):
        wrap_integrity_error.enqueue()
        [task] = drain(app)
        assert [error.class_name for error in task.errors] == ["ValueError"]

    def test_a_completion_that_rolls_back_fails_the_attempt(self):
        roll_back_completion.enqueue()
        with self.assertRaises(KeyError):
            drain(app)
        assert not Order.objects.exists()


class CommittedTransactionTests(TransactionTestCase):
    def setUp(self):
        assert app.inspector.count() == 0, "an earlier test's tasks are still there"

    def test_enqueues_join_the_current_transaction(self):
        with transaction.atomic():
            create_order.enqueue("kept")
            with suppress(KeyError), transaction.atomic():
                create_order.enqueue("dropped")
                async_to_sync(create_order.aenqueue)("dropped too")
                raise KeyError
            assert app.inspector.count() == 0
        create_order.enqueue("alone")
        assert [task.args["item"] for task in enqueued(app)] == ["kept", "alone"]

    def test_a_task_after_a_dropped_connection_succeeds(self):
        with app.worker(concurrency=1):
            pid, _ = create_order.enqueue("before").result(60)
            assert query_value("SELECT pg_terminate_backend(%s, 30000)", pid)
            assert create_order.enqueue("after").result(60)[0] != pid
        self.terminate_other_connections()

    @override_settings(DEBUG=True)
    def test_many_tasks_leave_connections_and_the_query_log_bounded(self):
        handles = app.enqueue_many(create_order.bind("x") for _ in range(1000))
        app.enqueue_many(create_order_async.bind("x") for _ in range(20))
        app.worker(concurrency=4, burst=True).run()
        assert Order.objects.count() == 1020
        results = [task.result for task in enqueued(app, id=handles[-1].id, state="completed")]
        assert results[0][1] == 1
        wait_until(lambda: count_other_connections() <= 8)
        self.terminate_other_connections()

    def test_a_supervised_worker_stays_in_the_test_database(self):
        write_invoice.enqueue(Order.objects.create(item="lamp").id)
        call_command("pgtasks", "worker", "--burst")
        assert Invoice.objects.count() == 1

    def test_a_step_and_an_enqueue_roll_back_with_their_atomic_block(self):
        create_order_in_step.enqueue()
        app.worker(burst=True).run()
        assert sorted(Order.objects.values_list("item", flat=True)) == ["follow-up", "lamp"]
        self.terminate_other_connections()

    def terminate_other_connections(self):
        query_value(
            "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
