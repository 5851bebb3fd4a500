"""The compact form in which a confirmation page carries the ids that it counted."""

import base64
import zlib
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise

from pgtasks.errors import InvalidOption
from pgtasks.web.guard import MAX_FORM_BYTES

# The most tasks that one confirmation covers.
MAX_ID_COUNT = 1_000_000
MAX_ENCODED_LENGTH = MAX_FORM_BYTES * 9 // 10


def encode_ids(ids: Sequence[int]) -> str:
    """Return the ascending `ids` as URL-safe text: their differences, compressed."""
    differences = ",".join(str(id - previous) for previous, id in pairwise(chain([0], ids)))
    return base64.urlsafe_b64encode(zlib.compress(differences.encode())).decode()


def decode_ids(text: str) -> list[int]:
    """Return the ids that `encode_ids` made `text` from. Raises `InvalidOption`."""
    decompressor = zlib.decompressobj()
    try:
        data = decompressor.decompress(base64.urlsafe_b64decode(text), 10 * MAX_ID_COUNT)
        if decompressor.eof and data.count(b",") < MAX_ID_COUNT:
            return list(accumulate(map(int, data.split(b","))))
    except ValueError, zlib.error:
        pass
    raise InvalidOption(f"counted_ids is not valid: {text!r:.40}; start the action again")
