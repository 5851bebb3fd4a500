"""A subscriber's declaration: which events enqueue it."""

import re
from collections.abc import Iterable
from typing import Any, Literal, get_args

import msgspec

from pgtasks.errors import InvalidOption
from pgtasks.validation import validate_name

SubscriptionKind = Literal["completed", "retry", "rescued", "archived", "cancelled"]
SUBSCRIPTION_KINDS: tuple[str, ...] = get_args(SubscriptionKind)


class Subscription(msgspec.Struct, frozen=True):
    """The data needed to enqueue the subscriber `name` from a process that lacks its handler."""

    name: str
    aliases: list[str]
    parameter: str
    queue: str
    kinds: list[str]
    # LIKE patterns for the names of the tasks whose events it receives.
    name_patterns: list[str]


def validate_kinds(kinds: tuple[Any, ...]) -> list[str]:
    """Return the distinct `kinds`, sorted. Raise `InvalidOption` for an unknown kind or none."""
    invalid_kinds = [kind for kind in kinds if kind not in SUBSCRIPTION_KINDS]
    if invalid_kinds or not kinds:
        received = f"{invalid_kinds[0]!r:.80}" if kinds else "none"
        raise InvalidOption(
            f"subscribe takes event kinds among {', '.join(SUBSCRIPTION_KINDS)}, not {received}: "
            'write @app.subscribe("archived", "cancelled")'
        )
    return sorted(set(kinds))


def build_name_patterns(names: Iterable[Any] | None) -> list[str]:
    """Return a LIKE pattern for each of `names`, in which `*` matches any text."""
    if names is None:
        return ["%"]
    escaped = [
        re.sub(r"[\\%_]", r"\\\g<0>", validate_name(name, "each of names")) for name in names
    ]
    if not escaped:
        raise InvalidOption("names is empty: name a task, or omit it to subscribe to all tasks")
    return sorted({name.replace("*", "%") for name in escaped})
