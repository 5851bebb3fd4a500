"""Fair keys: their form in indexes, and their weights.

A *fair group* is the tasks with one fair key, or all tasks without one. Its name is the value that
indexes sort by. The group without a key sorts last, so a priority's first index entry shows whether
any of its tasks has a key.
"""

from pgtasks.errors import InvalidOption
from pgtasks.model.keys import encode_key, is_hashed_key, validate_key

KEYED_GROUP_PREFIX = "+"
UNKEYED_GROUP = "~"

DEFAULT_WEIGHT = 1
MIN_WEIGHT = 0.001
MAX_WEIGHT = 1000


def get_fair_group(fair_key: str | None) -> str:
    """Return the name of the group of a task with `fair_key`."""
    return UNKEYED_GROUP if fair_key is None else KEYED_GROUP_PREFIX + fair_key


def is_keyed_group(group: str) -> bool:
    """Return whether the tasks of `group` have a fair key."""
    return group.startswith(KEYED_GROUP_PREFIX)


def encode_fair_key(key: object, field_name: str) -> str:
    """Validate `key` and return its stored form. `TaskInfo.fair_key` is in that form already."""
    text = validate_key(key, field_name)
    return text if is_hashed_key(text) else encode_key(text)


def validate_weight(weight: object) -> float:
    """Return `weight` as a float. Raise `InvalidOption` unless it is a number in range."""
    if (
        isinstance(weight, int | float)
        and not isinstance(weight, bool)
        and MIN_WEIGHT <= weight <= MAX_WEIGHT
    ):
        return float(weight)
    raise InvalidOption(
        f"weight must be a number from {MIN_WEIGHT} to {MAX_WEIGHT}, not {weight!r:.80}; "
        f"{DEFAULT_WEIGHT} is the default"
    )
