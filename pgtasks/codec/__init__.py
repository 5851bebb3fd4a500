"""JSON encoding of arguments and results. A value either round-trips unchanged or is rejected."""

from pgtasks.codec.calls import Codec
from pgtasks.codec.canonical import canonicalize_json
from pgtasks.codec.decorators import get_signature
from pgtasks.codec.results import decode_untyped_result
from pgtasks.codec.serializers import Serializer
from pgtasks.codec.values import decode_json, encode_json, encode_untyped, encode_untyped_args
from pgtasks.codec.wire import MAX_PAYLOAD

__all__ = [
    "MAX_PAYLOAD",
    "Codec",
    "Serializer",
    "canonicalize_json",
    "decode_json",
    "decode_untyped_result",
    "encode_json",
    "encode_untyped",
    "encode_untyped_args",
    "get_signature",
]
