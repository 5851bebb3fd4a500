"""Statement parameters for a database whose encoding cannot hold all of Unicode."""

import codecs
import functools
from typing import Any

import psycopg

from pgtasks.errors import InvalidValue

# SQL_ASCII stores any bytes without converting them.
UNRESTRICTED_ENCODINGS = {"UTF8", "SQL_ASCII"}


class EscapableJson(str):
    """JSON whose strings are only displayed, so a character may become an escape sequence."""


class UnencodableTextError(InvalidValue, psycopg.DataError):
    """Raised in place of the server's error 22P05, which would abort the transaction."""

    def __init__(self, character: str, encoding: str) -> None:
        super().__init__(
            f"the encoding {encoding} cannot hold the character {character!a}: remove it from the "
            "task's values, or use a UTF8 database and connection"
        )


def fit_to_encoding(values: list[Any], encoding: str) -> list[Any]:
    """Return `values` as a database in `encoding` can store them, or raise `InvalidValue`."""
    if encoding in UNRESTRICTED_ENCODINGS:
        return values
    return [_fit_text(value, encoding) if isinstance(value, str) else value for value in values]


def _fit_text(text: str, encoding: str) -> str:
    codec = _get_codec_name(encoding)
    if isinstance(text, EscapableJson):
        return text.encode(codec, "pgtasks.json_escape").decode(codec)
    try:
        text.encode(codec)
    except UnicodeEncodeError as error:
        raise UnencodableTextError(text[error.start], encoding) from None
    return text


@functools.cache
def _get_codec_name(encoding: str) -> str:
    try:
        return codecs.lookup(encoding.replace("WIN", "CP").replace("KOI8", "KOI8_")).name
    except LookupError:
        return "ascii"


def _escape_for_json(error: UnicodeError) -> tuple[str, int]:
    replacement, end = codecs.backslashreplace_errors(error)
    return str(replacement).replace("\\", "\\\\"), end


codecs.register_error("pgtasks.json_escape", _escape_for_json)
