"""Builds the definition of a schedule from a call."""

from typing import Any

from msgspec.structs import replace

from pgtasks.client.task import Call
from pgtasks.codec import canonicalize_json, decode_json, encode_untyped_args
from pgtasks.codec.canonical import canonicalize_value
from pgtasks.codec.values import join_arguments
from pgtasks.errors import InvalidOption, InvalidValue
from pgtasks.model.new_task import InsertParams
from pgtasks.model.schedule import Schedule
from pgtasks.model.timing import TimingOptions


def build_schedule(name: str, call: Call[Any], timing: TimingOptions) -> Schedule:
    """Return a validated schedule. Raise `InvalidOption`, with `name` in the message."""
    try:
        if call.connection is not None:
            raise InvalidOption(
                "its call carries a connection, but a schedule is stored through the app's pool, "
                "and workers enqueue its runs: remove the connection"
            )
        return Schedule.declare(name, (call.row, call.args), _canonicalize_call(call), timing)
    except InvalidOption as error:
        raise InvalidOption(f"schedule {name!r}: {error}") from None


def _canonicalize_call(call: Call[Any]) -> InsertParams:
    """Return the row and arguments of `call`, independent of the order of any set or dict."""
    definition = call.template.definition
    parameters = definition.codec.parameters if definition else ()
    try:
        values, text = _get_arguments(call)
    except InvalidValue:
        # Only the task's serializer can encode these arguments.
        assert definition
        return call.row, definition.codec.canonicalize_args(
            *definition.codec.decode_args(call.args)
        )
    names = [name for name in parameters if name in values]
    names += sorted(values.keys() - set(parameters))
    args = join_arguments({name: canonicalize_value(values[name]) for name in names})
    # In a call by name, `unique=True` derives its key from the JSON text.
    row = call.row if definition else call.template.build_row(args)
    # Sorting preserves the characters. Whatever else was lost, such as a time zone tag, must
    # still change the fingerprint.
    if (characters := sorted(text)) != sorted(args):
        args += "".join(characters)
    return replace(row, metadata=row.metadata and canonicalize_json(row.metadata)), args


def _get_arguments(call: Call[Any]) -> tuple[dict[str, Any], str]:
    """Return the arguments of `call` by name, and as JSON that no serializer has produced."""
    if not (definition := call.template.definition):
        return call.untyped_args or {}, call.args
    values = definition.codec.get_named_arguments(*definition.codec.decode_args(call.args))
    if definition.serializer:
        return values, encode_untyped_args(values)
    return {name: values[name] for name in decode_json(call.args)}, call.args
