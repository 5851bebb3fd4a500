"""Checksums by which a replay compares its calls with those of the stored children."""

import zlib
from collections.abc import Sequence
from typing import Any

import msgspec

from pgtasks.client.task import Call
from pgtasks.codec import decode_json, encode_untyped
from pgtasks.codec.canonical import canonicalize_value
from pgtasks.codec.serializers import Serializer, canonicalize_serialized
from pgtasks.db.statement import dump_json
from pgtasks.errors import InvalidValue
from pgtasks.model.attempt import ChildResult


class _CallChecksums(msgspec.Struct, frozen=True, array_like=True):
    args: int
    parameters: dict[str, int]
    # The task's other names, one of which a worker with older code may know it by.
    aliases: list[str] = []


_decode_call_checksums = msgspec.json.Decoder(_CallChecksums).decode


def encode_order_checksums(calls: Sequence[Call[Any]]) -> str:
    """Return a JSON pair: the checksums of the arguments in call order and in sorted order."""
    return dump_json(_compute_order_checksums(calls))


def is_reordered(checksums: str, calls: Sequence[Call[Any]]) -> bool:
    """Return whether `calls` are those of `checksums` in another order."""
    stored_ordered, stored_sorted = decode_json(checksums)
    current_ordered, current_sorted = _compute_order_checksums(calls)
    return bool(current_ordered != stored_ordered and current_sorted == stored_sorted)


def encode_argument_checksums(call: Call[Any]) -> str:
    """Return JSON: a checksum of the encoded arguments, one for each parameter, and the aliases."""
    aliases = sorted(_get_task_names(call) - {call.name})
    parameters = _compute_parameter_checksums(call)
    return dump_json(_CallChecksums(_compute_checksum(call.args), parameters, aliases))


def is_same_task(child: ChildResult, call: Call[Any]) -> bool:
    """Return whether the stored `child` and `call` have a task name or an alias in common."""
    if child.name in (names := _get_task_names(call)):
        return True
    checksums = child.argument_checksums
    return checksums is not None and not names.isdisjoint(_decode_call_checksums(checksums).aliases)


def find_changed_parameter(checksums: str, call: Call[Any]) -> str | None:
    """Return a parameter that `checksums` and `call` both have, with different values."""
    decoded = _decode_call_checksums(checksums)
    if decoded.args == _compute_checksum(call.args):
        return None
    stored, current = decoded.parameters, _compute_parameter_checksums(call)
    return next((name for name in stored if current.get(name, stored[name]) != stored[name]), None)


def _get_task_names(call: Call[Any]) -> set[str]:
    return call.template.definition.names if call.template.definition else {call.name}


def _compute_order_checksums(calls: Sequence[Call[Any]]) -> tuple[int, int]:
    args = [call.args for call in calls]
    return _compute_checksum("\n".join(args)), _compute_checksum("\n".join(sorted(args)))


def _compute_parameter_checksums(call: Call[Any]) -> dict[str, int]:
    """Equal values have equal checksums, in whatever order their sets and dicts were encoded."""
    definition = call.template.definition
    serializer = definition.serializer if definition else None
    named = definition.codec.decode_passed_args(call.args) if definition else decode_json(call.args)
    return {
        name: _compute_checksum(_canonicalize(value, serializer)) for name, value in named.items()
    }


def _canonicalize(value: Any, serializer: Serializer | None) -> str:
    if serializer is not None:
        try:
            encode_untyped(value, "argument")
        except InvalidValue:
            return canonicalize_serialized(serializer, value, "argument")
    return canonicalize_value(value)


def _compute_checksum(text: str) -> int:
    return zlib.crc32(text.encode())
