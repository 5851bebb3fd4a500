"""Wraps the output of a custom serializer in a JSON object."""

import hashlib
import io
import pickle
from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Any, Protocol

from pgtasks.codec.values import create_decode_error, decode_json, encode_json
from pgtasks.codec.wire import check_size
from pgtasks.errors import InvalidValue


class Serializer(Protocol):
    """An object with `dumps` and `loads`. `loads` receives the str or bytes from `dumps`."""

    def dumps(self, value: Any, /) -> str | bytes: ...

    def loads(self, data: Any, /) -> Any: ...


def serialize(serializer: Serializer, value: Any, label: str) -> str:
    """Return the output of `serializer.dumps` as `{"$text": ...}` or `{"$base64": ...}`."""
    try:
        payload = serializer.dumps(value)
        if isinstance(payload, str):
            return encode_json({"$text": payload}, label)
        check_size(len(payload), label)
        return encode_json({"$base64": b64encode(payload).decode()}, label)
    except InvalidValue:
        raise
    except Exception as error:
        raise InvalidValue(
            f"{label}: the task's serializer failed ({error}); "
            "pass values that its dumps turns into str or bytes"
        ) from error


def deserialize(serializer: Serializer, text: str, label: str) -> Any:
    """Reverse `serialize`. Return any other JSON as a plain value."""
    stored = decode_json(text)
    try:
        match stored:
            case {"$text": payload}:
                return serializer.loads(payload)
            case {"$base64": payload}:
                return serializer.loads(b64decode(payload, validate=True))
    except Exception as error:
        raise create_decode_error(label, error) from error
    return stored  # Enqueued by name or from SQL, where there is no serializer.


def canonicalize_serialized(serializer: Serializer, value: Any, label: str) -> str:
    """Return JSON that identifies `value`, independent of the order of any set in it."""
    with suppress(Exception):  # Only `serializer` can encode this value.
        pickler = _SetSortingPickler()
        digest = pickler.compute_digest(value)
        if pickler.has_set:
            return encode_json({"$digest": digest}, label)
    return serialize(serializer, value, label)


class _SetSortingPickler(pickle.Pickler):
    """Hashes any object's state. Its output is never loaded."""

    def __init__(self) -> None:
        self._output = io.BytesIO()
        super().__init__(self._output, protocol=5)
        # The memo would make the output depend on which equal objects are identical.
        self.fast = True
        self.has_set = False

    def compute_digest(self, value: Any) -> str:
        self.dump(value)
        return hashlib.sha256(self._output.getvalue()).hexdigest()

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, set | frozenset):
            return None
        self.has_set = True
        return sorted(_SetSortingPickler().compute_digest(item) for item in value)
