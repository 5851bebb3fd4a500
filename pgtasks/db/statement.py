"""Statements as values, so that any driver can run them.

A statement is a t-string with `$name` for parameters. Parameters carry casts, because the drivers
infer types differently. An interpolation is one of these:

- another t-string, `SCHEMA` or `SCHEMA_NAME`, which is inserted as SQL;
- a string or a number, which becomes a quoted literal;
- a string with the format `:i`, which becomes a quoted identifier.
"""

import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from enum import Enum
from string.templatelib import Interpolation, Template
from typing import Any, Protocol

import msgspec
from psycopg.sql import Identifier, quote

type Rows = list[Any]
type Query = tuple[Statement, dict[str, Any]]
# Work for a sync or async connection: yields queries, receives their rows, returns a result.
type QueryGenerator[T] = Generator[Query, Rows, T]

MAX_BATCH_ROWS = 5_000
MAX_BATCH_BYTES = 4 * 2**20

_PARAMETER = re.compile(r"\$([a-z_]+)")


class _SchemaPlaceholder(Enum):
    IDENTIFIER = "identifier"
    LITERAL = "literal"


# The schema as a quoted identifier, and its name as a string literal.
SCHEMA = _SchemaPlaceholder.IDENTIFIER
SCHEMA_NAME = _SchemaPlaceholder.LITERAL


class Statement:
    """One SQL statement, for any schema and driver."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._rendered: dict[tuple[str, bool], tuple[str, tuple[str, ...]]] = {}

    def render(self, schema: str, numbered: bool) -> tuple[str, tuple[str, ...]]:
        """Return the text, and the parameter name for each placeholder.

        Placeholders are `$1`, `$2` and so on if `numbered` is true, and otherwise `%s`.
        """
        if rendered := self._rendered.get((schema, numbered)):
            return rendered
        names: list[str] = []

        def replace_parameter(match: re.Match[str]) -> str:
            if not numbered or match[1] not in names:
                names.append(match[1])
            return f"${names.index(match[1]) + 1}" if numbered else "%s"

        parts = []
        for part in _flatten_template(self._template):
            text = part if isinstance(part, str) else _quote_value(part, schema)
            text = text if numbered else text.replace("%", "%%")
            parts.append(_PARAMETER.sub(replace_parameter, text) if isinstance(part, str) else text)
        rendered = self._rendered[schema, numbered] = "".join(parts), tuple(names)
        return rendered


class SettingsIndependentStatement(Statement):
    """A statement that reads no table, so planner settings and isolation do not affect it."""


class QueryExecutor(Protocol):
    """A pool, where each statement commits, or one connection inside a transaction."""

    notify: bool

    def run(self, statement: Statement, /, **params: Any) -> Rows:
        """Run `statement` and return its rows."""

    def transaction(self) -> AbstractContextManager[QueryExecutor]:
        """Begin a transaction, or join the one that is open."""


def join_sql(separator: Template, fragments: Iterable[Template]) -> Template:
    """Concatenate `fragments`, with `separator` between them."""
    return Template(
        *[
            part
            for fragment in fragments
            for part in (Interpolation(separator), Interpolation(fragment))
        ][1:]
    )


def _flatten_template(template: Template) -> Iterator[str | Interpolation[Any]]:
    for part in template:
        if isinstance(part, Interpolation) and isinstance(part.value, Template):
            yield from _flatten_template(part.value)
        else:
            yield part


def _quote_value(interpolation: Interpolation[Any], schema: str) -> str:
    value = interpolation.value
    if value is SCHEMA or interpolation.format_spec == "i":
        return Identifier(schema if value is SCHEMA else value).as_string()
    return quote(schema if value is SCHEMA_NAME else value)


def execute_queries[T](queries: QueryGenerator[T], db: QueryExecutor) -> T:
    """Run each query that `queries` yields on `db`, and return the generator's result."""
    rows: Any = None
    while True:
        try:
            statement, params = queries.send(rows)
        except StopIteration as stop:
            result: T = stop.value
            return result
        rows = db.run(statement, **params)


def dump_json(value: object) -> str:
    """Encode a batch as one parameter. Users' values go inside it as strings, never as JSON."""
    return msgspec.json.encode(value).decode()


def format_array_literal(values: list[int]) -> str:
    """Format ids as an array, which is much faster than a driver's adaptation of each."""
    return "{" + dump_json(values)[1:-1] + "}"


def split_into_batches[T](sized: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Split items, each given with its size, into batches bounded in rows and in bytes."""
    batch: list[T] = []
    total = 0
    for item, size in sized:
        batch.append(item)
        total += size
        if total >= MAX_BATCH_BYTES or len(batch) >= MAX_BATCH_ROWS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
