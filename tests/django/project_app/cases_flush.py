"""Django's `flush` sends no `post_migrate` signal after any of these tests."""

from django.test import TransactionTestCase

from pgtasks.django import app


class DatabaseWithoutModelsTests(TransactionTestCase):
    databases = ("queue",)

    def test_the_first_test_starts_without_tasks(self):
        assert app.inspector.count() == 0
        app.call("unknown").enqueue()

    test_the_second_test_starts_without_tasks = test_the_first_test_starts_without_tasks


class SerializedRollbackTests(DatabaseWithoutModelsTests):
    serialized_rollback = True


class AvailableAppsTests(DatabaseWithoutModelsTests):
    available_apps = ("shop",)
