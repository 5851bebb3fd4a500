"""`pgtasks task enqueue`."""

from contextlib import closing
from typing import Any, BinaryIO

import click

from pgtasks.app import App
from pgtasks.cli.json_lines import read_calls
from pgtasks.cli.output import json_option, print_message, print_result, render_text
from pgtasks.cli.parameters import DEADLINE, DURATION, JSON_OBJECT, TIMESTAMP
from pgtasks.cli.prompts import show_progress
from pgtasks.cli.target import pass_app
from pgtasks.client.definition import TaskDefinition
from pgtasks.client.task import Call
from pgtasks.codec import get_signature
from pgtasks.errors import InvalidValue
from pgtasks.formatting import format_count


@click.command("enqueue")
@click.argument("name")
@click.argument("args", type=JSON_OBJECT, required=False, metavar="[ARGS_JSON]")
@pass_app
@click.option(
    "--from",
    "file",
    type=click.File("rb"),
    help="JSON Lines: a task for each line's arguments. - is standard input.",
)
@click.option("--queue", "-q")
@click.option("--priority", type=int)
@click.option("--delay", type=DURATION, help="Such as 30, 30s or 1h30m.")
@click.option("--run-at", type=TIMESTAMP, help="Such as 2030-01-31T09:00Z.")
@click.option("--start-timeout", type=DURATION, help="Archive if not started this long after due.")
@click.option("--deadline", type=DEADLINE, help="A time, or a duration from the enqueue.")
@click.option("--max-attempts", type=int)
@click.option("--unique", metavar="KEY", help="Skip if an unfinished task has this key.")
@click.option("--debounce", type=DURATION, help="With --unique: run this long after the last call.")
@click.option("--debounce-max-wait", type=DURATION, help="But at most this long after the first.")
@click.option("--lane", metavar="KEY")
@click.option("--fair-key", metavar="KEY")
@json_option
def enqueue_task(
    app: App,
    name: str,
    args: dict[str, Any] | None,
    file: BinaryIO | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Enqueue a task by name, with its arguments as a JSON object.

    A file is enqueued in one transaction. Omitted options default to the handler's.
    """
    if file and (args is not None or options["unique"] is not None):
        raise click.UsageError("--from cannot be combined with ARGS_JSON or --unique")
    name = name.strip()
    definition = app.handlers.get(name)
    call_options = {option: value for option, value in options.items() if value is not None}
    # A separate App: `app` may have a `connection` callback, whose transaction would never commit.
    with closing(App(app.data_source, schema=app.schema, notify=app.notify)) as client:
        client.call(name).using(**call_options)  # validates the options before any line

        def bind_call(arguments: dict[str, Any]) -> Call[Any]:
            call = client.call(name, **arguments).using(**call_options)
            if definition:
                _validate_arguments(definition, call)
            return call

        with show_progress("Enqueue"):
            calls = read_calls(file.read(), bind_call) if file else [bind_call(args or {})]
            handles = client.enqueue_many(calls)
    if file:
        message = f"Enqueued {format_count(len(handles), 'task')}."
    elif handles[0].created:
        message = f"Enqueued task {handles[0].id}."
    else:
        message = f"Task {handles[0].id} has this key already."
    results = [{"id": handle.id, "created": handle.created} for handle in handles]
    print_result(results, as_json, lambda _: render_text(message))
    if app.handlers and not definition:
        warning = f"Warning: the app has no task named {name!r}, so it may never run."
        print_message(warning, stderr=True)


def _validate_arguments(definition: TaskDefinition, call: Call[Any]) -> None:
    """Raise `InvalidValue` if a worker could not decode `call.args` for `definition`."""
    try:
        definition.codec.decode_args(call.args)
    except InvalidValue as error:
        signature = f"{definition.name}{get_signature(definition.function)}"
        raise InvalidValue(f"{error.__context__ or error}; the task is {signature}") from None
