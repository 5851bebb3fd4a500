"""`pgtasks worker`."""

import logging
import sys
from difflib import get_close_matches
from typing import Any

import click

from pgtasks.app import App
from pgtasks.cli.parameters import DURATION, PORT
from pgtasks.cli.signals import exit_on_signal, ignore_signals
from pgtasks.cli.target import Target, combine_options, pass_target
from pgtasks.model.options import Options
from pgtasks.runtime.logs import configure_logging
from pgtasks.runtime.settings import WorkerSettings
from pgtasks.worker.supervisor import Supervisor

_DEFAULTS = WorkerSettings()

worker_options = combine_options(
    click.option(
        "--queues",
        "--queue",
        "-q",
        multiple=True,
        metavar="LIST",
        help="Such as mail,default or critical=6,low=1. Default: every queue.",
    ),
    click.option("--strict", is_flag=True, help="Serve the queues in the order listed."),
    click.option("--concurrency", "-c", default=_DEFAULTS.concurrency, help="Slots per process."),
    click.option("--processes", "-p", default=_DEFAULTS.processes, help="Worker processes."),
    click.option("--burst", is_flag=True, help="Exit once no task is due or running."),
    click.option(
        "--lease",
        type=DURATION,
        default=f"{_DEFAULTS.lease:g}s",
        help="Time without a heartbeat after which other workers rescue this worker's tasks.",
    ),
    click.option(
        "--shutdown-timeout",
        type=DURATION,
        default=f"{_DEFAULTS.shutdown_timeout:g}s",
        help="Time that running tasks get to finish after SIGTERM.",
    ),
    click.option("--max-tasks", type=int, help="Replace a process after this many tasks."),
    click.option("--max-memory", type=int, metavar="MB", help="Replace a process at this size."),
    click.option("--http-port", type=PORT, metavar="PORT", help="Serve /healthz and /metrics."),
    click.option(
        "--http-host",
        default=_DEFAULTS.http_host,
        metavar="HOST",
        help="The address for --http-port.",
    ),
    click.option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error", "critical"], case_sensitive=False),
        help="Default: the level that the app configures, or else info.",
    ),
    click.option(
        "--log-format",
        type=click.Choice(["text", "json"], case_sensitive=False),
        default=_DEFAULTS.log_format,
    ),
)


@click.command("worker")
@pass_target
@worker_options
def run_worker(target: Target, queues: tuple[str, ...], **options: Any) -> None:
    """Run tasks.

    SIGTERM or Ctrl-C lets running tasks finish, and a second one stops at once. SIGTSTP stops
    claiming until SIGCONT. Durations are written as 30, 30s or 1m.
    """
    exit_on_signal()
    settings = WorkerSettings.parse(queues or None, **options)
    sys.exit(run_supervisor(*target.load_worker_app(), settings))


def run_supervisor(app: App, spec: str, settings: WorkerSettings) -> int:
    """Configure logging, run the supervisor until it stops, and return the exit code."""
    configure_logging(settings.log_level, settings.log_format)
    _warn_about_misspelled_queues(app, settings)
    exit_code = Supervisor(app, spec, settings).run()
    ignore_signals()
    return exit_code


def _warn_about_misspelled_queues(app: App, settings: WorkerSettings) -> None:
    """Warn only about close matches, because `using(queue=...)` may name an undeclared queue."""
    declared = {Options(**handler.declared).queue for handler in app.handlers.values()}
    served = set(settings.queues or ())
    for queue in sorted(served - declared):
        for suggestion in get_close_matches(queue.lower(), declared - served, n=1):
            logging.getLogger("pgtasks").warning(
                "no task declares the queue %r; did you mean %r?", queue, suggestion
            )
