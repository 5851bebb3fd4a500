import json
import pickle
from contextlib import suppress
from datetime import timedelta

from django.core import checks
from django.core.management import call_command
from django.db import connection, transaction
from django.tasks import default_task_backend, signals, task
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.test import TestCase, TransactionTestCase, override_settings
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from django.utils.safestring import mark_safe
from shop.models import Order

from pgtasks import InvalidOption, Retention, SkipRetry
from pgtasks.dao.tasks.read import select_saved_state
from pgtasks.django import app
from pgtasks.testing import adrain, drain, enqueued
from project_app.django_tasks import (
    OutOfStock,
    async_noop,
    cancel_itself,
    echo_arguments,
    exceed_timeout,
    exit_process,
    fail_without_retry,
    raise_out_of_stock,
    raise_system_exit,
    return_unstorable_value,
    run_on_other_backend,
    skip_retry,
    succeed_on_third_attempt,
    sum_amounts,
    update_account,
)


def undecorated_function(): ...


class SignalRecorderMixin:
    def connect_receiver(self, signal, receiver):
        signal.connect(receiver)
        self.addCleanup(signal.disconnect, receiver)

    def record_statuses(self):
        statuses = []

        def receiver(signal, task_result, **_):
            statuses.append(task_result.status)

        for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
            self.connect_receiver(signal, receiver)
        return statuses


class BackendTests(SignalRecorderMixin, TestCase):
    def test_a_result_keeps_positional_and_keyword_arguments(self):
        calls = [([1], {}), ([1], {"second": 3}), ([], {"first": 1, "x": 2}), ([1, 2, 3], {"x": 4})]
        for args, kwargs in calls:
            result = echo_arguments.get_result(echo_arguments.enqueue(*args, **kwargs).id)
            assert (result.args, result.kwargs) == (args, kwargs)
        drain(app)
        result.refresh()
        assert result.return_value == [1, 2, [3], {"x": 4}]
        assert result.enqueued_at <= result.started_at <= result.finished_at
        assert (result.attempts, result.task) == (1, echo_arguments)

    def test_a_stored_result_equals_the_enqueued_one(self):
        result = echo_arguments.using(max_attempts=7).enqueue(1, second=3)
        assert echo_arguments.get_result(result.id) == result

    def test_a_duplicate_returns_the_existing_result(self):
        assert update_account.enqueue(1, "first") == update_account.enqueue(1, "second")

    def test_system_exit_is_a_failure_with_a_complete_traceback(self):
        result = raise_system_exit.enqueue()
        with self.assertLogs("django.tasks", "ERROR") as logs, suppress(SystemExit):
            drain(app)
        assert [record.exc_info[0] for record in logs.records] == [SystemExit]
        result.refresh()
        assert result.errors[0].traceback.endswith("SystemExit: no stock\n")

    def test_success_is_signalled_once_it_is_stored(self):
        statuses = []

        def receiver(task_result, **_):
            stored_result = echo_arguments.get_result(task_result.id)
            statuses.append((task_result.status, stored_result.status))

        self.connect_receiver(signals.task_finished, receiver)
        echo_arguments.enqueue(1)
        drain(app)
        assert statuses == [("SUCCESSFUL", "SUCCESSFUL")]

    def test_a_task_that_returns_after_its_timeout_is_signalled_only_as_failed(self):
        echo_arguments.using(timeout=1e-6, max_attempts=1).enqueue(1)
        statuses = self.record_statuses()
        drain(app, raise_errors=False)
        assert statuses == ["RUNNING", "FAILED"]

    def test_a_receiver_that_replaces_djangos_logger_gets_the_whole_result(self):
        results = []
        signals.task_finished.disconnect(signals.log_task_finished)
        self.addCleanup(signals.task_finished.connect, signals.log_task_finished)
        self.connect_receiver(
            signals.task_finished, lambda task_result, **_: results.append(task_result)
        )
        echo_arguments.enqueue(1)
        drain(app)
        assert [(result.args, result.return_value) for result in results] == [([1], [1, 2, [], {}])]

    def test_queue_priority_and_options_are_stored(self):
        later = timezone.now() + timedelta(hours=1)
        changed = echo_arguments.using(queue_name="mail", max_attempts=7).using(
            priority=9, run_after=later
        )
        changed.enqueue(1)
        echo_arguments.enqueue(1)
        overridden, unchanged = enqueued(app)
        assert (overridden.queue, overridden.priority, overridden.max_attempts) == ("mail", 9, 7)
        assert overridden.run_at == later
        assert (unchanged.queue, unchanged.priority, unchanged.max_attempts) == ("default", 5, 2)

    async def test_an_async_task_is_retried_and_sees_its_context(self):
        result = await succeed_on_third_attempt.aenqueue(mark_safe("lamp"))
        await adrain(app)
        await result.arefresh()
        assert result.return_value == ["RUNNING", 2, ["lamp"]]
        assert result.attempts == 3

    def test_a_failure_is_signalled_once_and_keeps_its_class(self):
        statuses = self.record_statuses()
        result = raise_out_of_stock.enqueue()
        with self.assertLogs("django.tasks", "ERROR"), self.assertRaises(OutOfStock):
            drain(app)
        result.refresh()
        assert statuses == ["READY", "RUNNING", "RUNNING", "FAILED"]
        assert [error.exception_class for error in result.errors] == [OutOfStock] * 2
        assert "OutOfStock: lamp" in result.errors[0].traceback

    def test_a_pgtasks_exception_is_stored_and_reported_by_its_public_path(self):
        result = skip_retry.enqueue()
        drain(app, raise_errors=False)
        result.refresh()
        assert [error.exception_class_path for error in result.errors] == ["pgtasks.SkipRetry"]
        saved_state = select_saved_state(app.db, int(result.id))
        assert saved_state["django"]["classes"] == {"SkipRetry": "pgtasks.SkipRetry"}

    def test_a_stored_path_of_a_removed_pgtasks_module_is_resolved(self):
        result = skip_retry.enqueue()
        drain(app, raise_errors=False)
        saved_state = {"django": {"classes": {"SkipRetry": "pgtasks.signals.SkipRetry"}}}
        with connection.cursor() as cursor:
            cursor.execute(
                'UPDATE "Task %%s".tasks SET saved_state = %s', [json.dumps(saved_state)]
            )
            assert cursor.rowcount == 1
        result.refresh()
        assert result.errors[0].exception_class is SkipRetry

    def test_annotations_may_be_imported_under_type_checking(self):
        result = sum_amounts.enqueue([1, 2])
        drain(app)
        result.refresh()
        assert (result.args, result.return_value) == ([[1, 2]], 3)

    def test_a_result_that_cannot_be_stored_is_not_retried(self):
        for kind, error_class in (("object", TypeError), ("nan", ValueError)):
            result = return_unstorable_value.enqueue(kind)
            statuses = self.record_statuses()
            [task_info] = drain(app, raise_errors=False)
            assert (task_info.state, task_info.attempt) == ("archived", 1)
            assert statuses == ["RUNNING", "FAILED"]
            result.refresh()
            assert issubclass(result.errors[0].exception_class, error_class)

    def test_failures_decided_outside_the_function_are_signalled_once(self):
        for failing_task, cause in [
            (exceed_timeout, TimeoutError),
            (fail_without_retry, OutOfStock),
        ]:
            result, statuses = failing_task.enqueue(), self.record_statuses()
            with self.assertLogs("django.tasks", "ERROR") as logs:
                drain(app, raise_errors=False)
            result.refresh()
            assert statuses == ["RUNNING", "FAILED"]
            assert result.errors[-1].exception_class is cause
            assert cause.__name__ in logs.output[0]

    def test_cancelling_is_signalled_also_after_a_revival(self):
        id, statuses = int(raise_out_of_stock.enqueue().id), self.record_statuses()
        drain(app, raise_errors=False)
        app.inspector.run(id=id)
        app.call("not.djangos").enqueue()
        with self.assertNoLogs("pgtasks", "WARNING"):
            assert app.inspector.cancel(state="pending") == 2
        assert statuses == ["RUNNING", "RUNNING", "FAILED", "FAILED"]

    def test_the_row_is_read_only_if_a_custom_receiver_is_connected(self):
        def count_row_reads():
            echo_arguments.enqueue(1)
            async_noop.enqueue()
            with (
                CaptureQueriesContext(connection) as queries,
                self.assertLogs("django.tasks") as log,
            ):
                drain(app)
            assert [line.partition("state=")[2] for line in log.output] == [
                "RUNNING",
                "SUCCESSFUL",
            ] * 2
            return sum("successor_id FROM" in query["sql"] for query in queries)

        baseline_count = count_row_reads()
        self.record_statuses()
        assert count_row_reads() == baseline_count + 2

    def test_a_result_keeps_its_tasks_run_after(self):
        later = timezone.now() + timedelta(hours=1)
        id = echo_arguments.using(run_after=later).enqueue(1).id
        assert echo_arguments.get_result(id).task.run_after == later

    def test_keys_are_templates_over_the_arguments(self):
        assert update_account.enqueue(1, "a").id == update_account.enqueue(note="b", account=1).id
        assert update_account.enqueue(1, "a").id != update_account.enqueue(2, "a").id

    def test_a_rollback_discards_the_task(self):
        with suppress(KeyError), transaction.atomic():
            result = echo_arguments.enqueue(1)
            raise KeyError
        with self.assertRaises(TaskResultDoesNotExist):
            result.refresh()

    def test_invalid_input_is_rejected(self):
        unknown = app.call("os.getcwd").enqueue().id
        for id in ("", "abc", "9" * 30, "-1", str(unknown)):
            with self.assertRaises(TaskResultDoesNotExist):
                default_task_backend.get_result(id)
        with self.assertRaises(TaskResultMismatch):
            raise_out_of_stock.get_result(echo_arguments.enqueue(1).id)
        with self.assertRaises(InvalidTask):
            echo_arguments.using(queue="nowhere")
        with self.assertRaisesMessage(InvalidOption, "max_attempts"):
            echo_arguments.using(max_attempt=1)

    def test_options_pass_through_the_decorator_and_pickle(self):
        task(max_attempts=9)(undecorated_function).enqueue()
        pickle.loads(pickle.dumps(echo_arguments.using(max_attempts=8))).enqueue(1)
        assert [task.max_attempts for task in enqueued(app)] == [9, 8]

    def test_system_checks_report_an_invalid_option(self):
        backend_settings = {"BACKEND": "pgtasks.django.Backend", "OPTIONS": {"timeout": -1}}
        with override_settings(TASKS={"default": backend_settings}):
            assert [message.id for message in checks.run_checks()] == ["pgtasks.E003"]


class WorkerTests(SignalRecorderMixin, TransactionTestCase):
    def test_a_task_that_returns_once_cancelled_is_signalled_as_failed(self):
        cancel_itself.enqueue()
        statuses = self.record_statuses()
        app.worker(burst=True).run()
        assert statuses == ["RUNNING", "FAILED"]

    def test_a_receiver_gets_the_result_of_a_task_that_is_deleted_as_it_completes(self):
        values = []
        self.connect_receiver(
            signals.task_finished, lambda task_result, **_: values.append(task_result.return_value)
        )
        self.addCleanup(app.configure, retention=app.retention)
        app.configure(retention=Retention(completed=0))
        sum_amounts.enqueue([1, 2])
        app.worker(burst=True).run()
        assert (values, app.inspector.count()) == ([3], 0)

    @override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo")
    def test_without_time_zones_a_signals_times_are_local(self):
        results = []

        def receiver(task_result, **_):
            results.append(task_result)

        self.connect_receiver(signals.task_finished, receiver)
        echo_arguments.enqueue(1)
        drain(app)
        assert results[0].enqueued_at <= results[0].started_at <= results[0].finished_at

    def test_a_worker_process_registers_the_tasks_and_a_crash_is_signalled(self):
        results = [
            succeed_on_third_attempt.enqueue("lamp"),
            run_on_other_backend.using(backend="default").enqueue(),
        ]

        def record_failure(task_result, **_):
            cause = task_result.errors[-1].exception_class.__name__
            Order.objects.create(item=f"{task_result.id} {task_result.status} {cause}")

        # This process is the supervisor, which stores the outcome of the crashed task.
        self.connect_receiver(signals.task_finished, record_failure)
        # First, so that no other outcome is lost with its process.
        lost = exit_process.using(priority=100).enqueue()
        call_command("pgtasks", "worker", "--burst", "--concurrency=1")
        assert Order.objects.get().item == f"{lost.id} FAILED WorkerLost"
        for result in results:
            result.refresh()
        assert [result.return_value for result in results] == [["RUNNING", 2, ["lamp"]], "ran"]
