"""`manage.py pgtasks ...`: the pgtasks command line, run on Django's app."""

import argparse
import json
import os
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.db import connections

from pgtasks.cli import main

# Worker processes reload the settings, and need this variable to connect to a test database.
DATABASE_NAMES_VARIABLE = "PGTASKS_DJANGO_DATABASE_NAMES"


class Command(BaseCommand):  # type: ignore[misc]
    """Runs a pgtasks command on `pgtasks.django.app`."""

    help = "Run a pgtasks command, such as `worker`. `manage.py pgtasks --help` lists them."

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Accept any arguments: the pgtasks command line parses them."""
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        """Pass `argv`, including --help, to the pgtasks command line."""
        # Django has already applied these two options.
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        _, args = parser.parse_known_args(argv[2:])
        self._run_cli(args, f"{os.path.basename(argv[0])} pgtasks")

    def handle(self, *args: str, **_: Any) -> None:
        """Run for `call_command`. Raise `CommandError` if the exit code is not 0."""
        try:
            self._run_cli(list(args), "pgtasks")
        except SystemExit as error:
            if error.code:
                raise CommandError(f"pgtasks exited with code {error.code}") from None

    def _run_cli(self, args: list[str], program_name: str) -> None:
        databases = connections.settings.items()
        database_names = {alias: str(db["NAME"]) for alias, db in databases if db["NAME"]}
        os.environ["PGTASKS_APP"] = "pgtasks.django.worker:app"
        os.environ[DATABASE_NAMES_VARIABLE] = json.dumps(database_names)
        main(args, program_name)
