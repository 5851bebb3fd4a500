"""Unique keys, admission keys, and the templates that produce them.

Lane, limit and debounce keys are admission keys: a task must be admitted at its debounce key, then
at its lane, and then at all of its limits together, before a worker can claim it.
"""

import copy
import hashlib
import re
import string
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, StrEnum
from typing import Any

from pgtasks.codec.objects import get_fields, update_fields
from pgtasks.errors import InvalidOption

_MAX_KEY_LENGTH = 300


class KeyKind(StrEnum):
    """The kind of an admission key or of a `waits_for` value. Each value is the stored prefix."""

    DEBOUNCE = "debounce:"
    LANE = "lane:"
    BATCH = "batch:"
    LIMIT = "limit:"
    # Not an admission key: the task is unresolved, and waits for a worker that has its handler.
    HANDLER = "handler:"

    def build_key(self, name: str) -> str:
        """Return the key of this kind for `name`."""
        return self + name

    def matches(self, key: str | None) -> bool:
        """Return whether `key` is of this kind."""
        return key is not None and key.startswith(self)

    @property
    def upper_bound(self) -> str:
        """The first string that sorts after all keys of this kind, in the C collation."""
        return self.removesuffix(":") + ";"


def validate_key(key: object, field_name: str) -> str:
    """Return `key` as a plain `str`. Raises `InvalidOption` unless it is non-blank text."""
    if not isinstance(key, str) or not key.strip():
        raise InvalidOption(f"{field_name} must be text that is not blank, not {key!r:.80}")
    return str.__str__(key)


def encode_key(key: str) -> str:
    """Encode `key` as printable text that fits in an index entry and stays distinct."""
    if len(key) < _MAX_KEY_LENGTH and key.isprintable():
        return key
    escaped = key[:100].encode("unicode_escape").decode()[:100]
    # Padded to a length that no literal key has, so the two kinds never collide.
    digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
    return f"{escaped}...{digest}".ljust(_MAX_KEY_LENGTH, ".")


def is_hashed_key(key: str) -> bool:
    """Return whether `key` is what `encode_key` returns for a long or unprintable key."""
    return len(key) == _MAX_KEY_LENGTH and bool(re.fullmatch(r"[ -~]*\.{3}[0-9a-f]{64}\.+", key))


def get_lane_prefix(template: str) -> str:
    """Return text that the admission key of each lane rendered from `template` starts with."""
    # `encode_key` keeps up to 100 printable ASCII characters, except for a backslash.
    return KeyKind.LANE.build_key(re.split(r"[^ -~]|[{}\\]", template)[0][:100])


def get_limit_key(admission_keys: Sequence[str] | None) -> str | None:
    """Return the first limit key, if any. Each delivery is admitted at the limits again."""
    return next(filter(KeyKind.LIMIT.matches, admission_keys or ()), None)


def validate_template(template: str, field_name: str, parameters: Collection[str]) -> None:
    """Raise `InvalidOption` if `template` is malformed or has a field not in `parameters`."""
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(template)]
    except ValueError as error:
        raise InvalidOption(f"{field_name} {template!r} is not a valid template: {error}") from None
    for field in fields:
        if field is not None and re.split(r"[.\[]", field)[0] not in parameters:
            raise InvalidOption(
                f"{field_name} {template!r} uses {{{field}}}, which is not a parameter; "
                f"the task's parameters are: {', '.join(parameters) or 'none'}"
            )


def render_template(template: str, field_name: str, arguments: Mapping[str, Any]) -> str:
    """Format `template` with the canonical form of `arguments`, or raise `InvalidOption`."""
    try:
        return _FORMATTER.vformat(template, (), arguments)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InvalidOption(f"{field_name} {template!r} cannot be rendered: {error!r}") from None


class CanonicalFormatter(string.Formatter):
    """A formatter that renders equal values identically in every process."""

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        """Apply `conversion` to the canonical form of `value`. An enum renders as its value."""
        plain = value.value if isinstance(value, Enum) else value
        return super().convert_field(canonicalize_value(plain), conversion)


_FORMATTER = CanonicalFormatter()


def canonicalize_value(value: Any) -> Any:
    """Return a form of `value` whose text depends on neither insertion order nor hash seed."""
    match value:
        case str() | int() | Enum():
            return value
        case set() | frozenset():
            return sorted(map(canonicalize_value, value), key=repr)
        case dict():
            return {key: canonicalize_value(value[key]) for key in sorted(value, key=repr)}
        case list() | tuple():
            return [canonicalize_value(member) for member in value]
    if get_fields(value):
        update_fields(value := copy.copy(value), canonicalize_value)
    return value
