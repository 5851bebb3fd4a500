"""The stored form: msgspec's JSON, a few more types, and the limits."""

import gc
import ipaddress
import re
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from fractions import Fraction
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from pgtasks.codec.objects import dump_model, is_model
from pgtasks.codec.pydantic_types import is_pydantic_type, simplify_instance
from pgtasks.errors import InvalidValue

MAX_PAYLOAD = 8 * 1024 * 1024
MAX_DEPTH = 128

SCALARS = frozenset({str, int, float, bool, type(None)})
PLAIN = SCALARS | {list, dict}
# Stored as `str(value)`, and restored by the constructor. A subclass precedes its base class.
TEXT_TYPES: tuple[type, ...] = (
    *(Path, PurePosixPath, PureWindowsPath, Fraction, complex, ZoneInfo),
    *(ipaddress.IPv4Interface, ipaddress.IPv4Address, ipaddress.IPv4Network),
    *(ipaddress.IPv6Interface, ipaddress.IPv6Address, ipaddress.IPv6Network),
)
# The start of a result in the form of `pgtasks.codec.described`.
DESCRIBED_PREFIX = '{"\\u0024type":'


def _simplify(value: Any) -> Any:
    """Convert a value that msgspec cannot encode to one that it can."""
    if is_model(type(value)):
        return msgspec.Raw(dump_model(value))
    if is_pydantic_type(type(value)) and not isinstance(value, str | int | float):
        return simplify_instance(value)
    match value:
        case str():
            return str.__str__(value)
        case bool():  # A dict key.
            return "true" if value else "false"
        case re.Pattern():
            return value.pattern
        case int():
            return int(value)
        case float():
            return float(value)
        case datetime():
            return datetime.combine(value.date(), value.timetz())
        case date():
            return date(value.year, value.month, value.day)
        case _ if isinstance(value, (PurePath, *TEXT_TYPES)):
            return str(value)
        case Mapping():
            return dict(value)
        case Sequence() if len(value) <= MAX_PAYLOAD:
            return list(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


dump = msgspec.json.Encoder(enc_hook=_simplify).encode
dump_builtin = msgspec.json.Encoder().encode
load = msgspec.json.Decoder().decode


def has_plain_types(values: Sequence[Any], depth: int = 0) -> bool:
    """Whether finite values hold exactly JSON's own types, within MAX_DEPTH.

    Taking a whole level at a time keeps the loop over the items in C.
    """
    while values:
        if depth > MAX_DEPTH or not PLAIN.issuperset(map(type, values)):
            return False
        values = gc.get_referents(*values)
        depth += 1
    return True


def has_nul(text: str) -> bool:
    """Whether JSON text holds NUL, as opposed to a backslash followed by `u0000`."""
    return "\\" in text and "\\u0000" in text and "\\u0000" in text.replace("\\\\", "")


def check_size(size: int, label: str, limit: int = MAX_PAYLOAD) -> None:
    """Raise `InvalidValue` if `size` exceeds `limit` bytes."""
    if size > limit:
        raise InvalidValue(
            f"{label}: at least {size:,} bytes of JSON is over the limit of {limit:,}; "
            "store the data elsewhere and pass a reference to it"
        )
