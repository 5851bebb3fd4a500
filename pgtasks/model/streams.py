"""The items of a task's stream, and their limits."""

from typing import Any

import msgspec

MAX_ITEM_BYTES = 2**20
MAX_STREAM_BYTES = 16 * 2**20
# Each item counts this much more than its JSON, which also bounds the number of rows.
ITEM_OVERHEAD_BYTES = 32

STREAM_FULL_MESSAGE = (
    f"the task's stream would exceed its limit of {MAX_STREAM_BYTES:,} bytes over all attempts "
    f"(each item counts its JSON and {ITEM_OVERHEAD_BYTES} bytes): store large output elsewhere, "
    "and write a reference to it"
)


class StreamItem(msgspec.Struct, frozen=True):
    """One value that a handler passed to `ctx.write_stream`.

    Attributes:
        offset: The item's position, from 1 and without gaps. `read_stream(after=)` takes it.
        attempt: The attempt that wrote the item. A retry writes its output again.
        value: The JSON value.
    """

    offset: int
    attempt: int
    value: Any


class StreamBatch(msgspec.Struct, frozen=True):
    """Encoded values of one delivery. `start` is the number of its writes that precede them."""

    task_id: int
    token: int
    attempt: int
    start: int
    values: list[str]

    @property
    def end(self) -> int:
        """The number of the delivery's writes up to and including the last of `values`."""
        return self.start + len(self.values)


def get_item_size(value: str) -> int:
    """Return the bytes that the encoded `value` counts against `MAX_STREAM_BYTES`."""
    return len(value.encode()) + ITEM_OVERHEAD_BYTES
