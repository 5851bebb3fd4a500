"""`Signal`: the name and value type of a message to a task."""

from functools import cached_property
from typing import Any, ClassVar, overload
from uuid import UUID
from weakref import WeakSet

from pgtasks.codec import hints
from pgtasks.codec.values import ValueType
from pgtasks.errors import InvalidOption, InvalidValue
from pgtasks.model.keys import validate_key
from pgtasks.validation import validate_name

# The limits on the unread signals of one task. The SQL function `try_send_signal` has the same.
MAX_UNREAD_COUNT = 10_000
MAX_UNREAD_BYTES = 16 * 2**20


class Signal[T]:
    """A named, typed message, for `handle.send_signal` and `ctx.wait_for_signal`.

    Args:
        name: The stored name. A sender and a handler agree on a signal by its name.
        type: Any annotation that a task's parameter may have. With None, the signal has no value.
    """

    # For `pgtasks task signal`, which has only a name.
    instances: ClassVar[WeakSet[Signal[Any]]] = WeakSet()

    @overload
    def __init__(self: Signal[None], name: str, type: None = None) -> None: ...
    @overload
    def __init__(self, name: str, type: type[T]) -> None: ...
    @overload
    def __init__(self, name: str, type: Any) -> None: ...
    def __init__(self, name: str, type: Any = None) -> None:
        self.name = validate_name(name, "signal name")
        if isinstance(type, str | bytes | int | float | list | dict | tuple | set):
            raise InvalidOption(
                f"the type of signal {name!r} must be a class or an annotation, such as Payment or "
                f"list[int], not {type!r:.80}"
            )
        self.type = type
        Signal.instances.add(self)

    def encode(self, value: T) -> str:
        """Return `value` as JSON. Raises `InvalidValue` unless it has the signal's type."""
        if self.type is None and value is not None:
            raise InvalidValue(
                f"signal {self.name!r} has no type, so its value must be None, not "
                f"{value!r:.80}: declare it as Signal({self.name!r}, type)"
            )
        return self._value_type.encode(value, self._label)

    def decode(self, text: str) -> T:
        """Return the value that `text` encodes. Raises `InvalidValue` if it has another type."""
        value: T = self._value_type.decode(text, self._label)
        return value

    @cached_property
    def _value_type(self) -> ValueType:
        return ValueType(type(None) if self.type is None else hints.expand(self.type))

    @property
    def _label(self) -> str:
        return f"the value of signal {self.name!r}"

    def __repr__(self) -> str:
        return f"<Signal {self.name}>"


def validate_signal(signal: object) -> Signal[Any]:
    """Return `signal`. Raises `InvalidOption` unless it is a `Signal`."""
    if not isinstance(signal, Signal):
        raise InvalidOption(f"signal must be a Signal(name, type), not {signal!r:.80}")
    return signal


def convert_to_key(key: object, name: str) -> str:
    """Return `key` as text, where an integer or a UUID is as a key template renders it."""
    is_id = isinstance(key, int | UUID) and not isinstance(key, bool)
    return validate_key(str(key) if is_id else key, name)


def validate_idempotency_key(key: object) -> str | None:
    """Return `key` as text that PostgreSQL accepts, or None if it is None."""
    if key is None:
        return None
    if not (text := convert_to_key(key, "idempotency_key")).isprintable():
        raise InvalidOption(f"idempotency_key must be printable text, not {key!r:.80}")
    return text
