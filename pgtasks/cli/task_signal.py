"""`pgtasks task signal`."""

import click

from pgtasks.app import App
from pgtasks.cli.output import json_option, print_result, render_text
from pgtasks.cli.parameters import TASK_ID
from pgtasks.cli.target import pass_app
from pgtasks.codec import decode_json, encode_json
from pgtasks.dao.workflows.signals import generate_send_queries
from pgtasks.errors import InvalidValue
from pgtasks.model.signals import Signal, validate_idempotency_key
from pgtasks.validation import validate_name


@click.command("signal")
@click.argument("id", type=TASK_ID)
@click.argument("name")
@click.argument("value", default="null", metavar="[VALUE_JSON]")
@pass_app
@click.option("--idempotency-key", metavar="KEY", help="Do nothing if this key was sent before.")
@json_option
def send_signal(
    app: App, id: int, name: str, value: str, idempotency_key: str | None, as_json: bool
) -> None:
    """Send a signal to a task, with its value as JSON.

    If the app declares a Signal of this name, the value must have its type.
    """
    name, key = (
        validate_name(name.strip(), "signal name"),
        validate_idempotency_key(idempotency_key),
    )
    try:
        value = encode_json(decode_json(value), "VALUE_JSON")
    except InvalidValue as error:
        hint = """a string needs quotes, as in '"text"'"""
        raise click.BadParameter(f"{error} ({hint})", param_hint="VALUE_JSON") from None
    _validate_type(name, value)
    is_sent = app.run_queries(generate_send_queries(id, name, value, key, app.notify), None)
    message = (
        f"Sent {name} to task {id}." if is_sent else "This key was sent before: nothing to do."
    )
    print_result({"sent": is_sent}, as_json, lambda _: render_text(message))


def _validate_type(name: str, value: str) -> None:
    """Raise `InvalidValue` if signals named `name` are declared, and none accepts `value`."""
    errors = []
    for signal in [signal for signal in Signal.instances if signal.name == name]:
        try:
            signal.decode(value)
        except InvalidValue as error:
            errors.append(error)
        else:
            return
    if errors:
        raise errors[0]
