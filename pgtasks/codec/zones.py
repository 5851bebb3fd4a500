"""Stores a datetime's time zone or fold as a tag: "2030-01-01T09:00:00+01:00[Europe/Berlin]".

msgspec and pydantic encode only the UTC offset, so tags are added after encoding and removed before
decoding.
"""

import functools
import re
from collections import defaultdict, deque
from collections.abc import Iterable
from datetime import datetime, time
from typing import Any
from zoneinfo import ZoneInfo

from pgtasks.codec.objects import update_fields
from pgtasks.codec.wire import dump

# In an ambiguous DST hour, a naive datetime or time has no offset that identifies the occurrence.
_FOLD_TAG = "_fold=1"
_TIMESTAMP = rb'"((?:\d{4}-\d\d-\d\dT)?\d\d:[\d:.Z+-]+)'
_UNTAGGED = re.compile(_TIMESTAMP + b'"')
_TAGGED = re.compile(_TIMESTAMP + rb'\[([\w/=+-]+)\]"')


def get_tag(timestamp: datetime | time) -> str | None:
    """Return the tag: "" if none is needed, or None for an unnamed variable-offset time zone."""
    if timestamp.tzinfo is None:
        return _FOLD_TAG if timestamp.fold else ""
    if timestamp.tzinfo.utcoffset(None) is not None:
        return ""
    return timestamp.tzinfo.key if isinstance(timestamp.tzinfo, ZoneInfo) else None


def has_tags(data: bytes) -> bool:
    """Return whether the JSON `data` contains a tagged timestamp."""
    return bool(_TAGGED.search(data))


def add_tags(data: bytes, timestamps: Iterable[datetime | time]) -> bytes:
    """Return `data` with `timestamps` tagged. The caller verifies the round trip."""
    tagged = {
        dump(timestamp): dump(timestamp)[:-1] + f'[{tag}]"'.encode()
        for timestamp in timestamps
        if (tag := get_tag(timestamp))
    }
    return _UNTAGGED.sub(lambda match: tagged.get(match[0], match[0]), data) if tagged else data


def remove_tags(data: bytes) -> tuple[bytes, dict[str, str]]:
    """Return `data` without tags, and the tag of each ISO timestamp."""
    tags = {}
    for timestamp, tag in _TAGGED.findall(data):
        cls = datetime if b"T" in timestamp else time
        tags[cls.fromisoformat(timestamp.decode()).isoformat()] = tag.decode()
    return _TAGGED.sub(rb'"\1"', data), tags


def restore_timezones(tags: dict[str, str], value: Any) -> Any:
    """Return the decoded `value` with `tags` applied to its datetimes."""
    restore = functools.partial(restore_timezones, tags)
    if isinstance(value, datetime):
        return _apply_tag(value, tag) if (tag := tags.get(value.isoformat())) else value
    if isinstance(value, time):
        return value.replace(fold=1) if tags.get(value.isoformat()) == _FOLD_TAG else value
    if isinstance(value, dict | frozendict):
        items = {restore(key): restore(item) for key, item in value.items()}
        if isinstance(value, defaultdict):
            return defaultdict(value.default_factory, items)
        return type(value)(items)
    if type(value) in (list, tuple, set, frozenset, deque):
        return type(value)(map(restore, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(restore, value))
    update_fields(value, restore)
    return value


def _apply_tag(timestamp: datetime, tag: str) -> datetime:
    if tag == _FOLD_TAG:
        return timestamp.replace(fold=1)
    for fold in (0, 1):
        aware = timestamp.replace(tzinfo=ZoneInfo(tag), fold=fold)
        if timestamp.utcoffset() in (None, aware.utcoffset()):
            return aware
    # The sender's time zone database differs from this one. Preserve the instant.
    return timestamp.astimezone(ZoneInfo(tag))
