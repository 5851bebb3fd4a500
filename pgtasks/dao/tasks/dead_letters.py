"""Dead letters: the tasks that are enqueued when others are archived."""

from collections.abc import Sequence

import msgspec

from pgtasks.codec.wire import MAX_DEPTH, MAX_PAYLOAD, has_nul, has_plain_types, load
from pgtasks.dao.tasks.insert import insert_tasks
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json, split_into_batches
from pgtasks.model.failures import MAX_MESSAGE_LENGTH, MAX_TRACEBACK_LENGTH
from pgtasks.model.new_task import InsertParams, build_new_task_by_name
from pgtasks.model.options import load_options
from pgtasks.model.transitions import LockedTaskRow

_SELECT_SIZES = Statement(t"""
    SELECT id, args_size + jsonb_array_length(errors) * {MAX_MESSAGE_LENGTH + MAX_TRACEBACK_LENGTH}
    FROM {SCHEMA}.tasks WHERE id = ANY($ids::bigint[])
""")

# SQL can store arguments of any size. Those above the limit of a payload are not read.
_SELECT_CONTENTS = Statement(t"""
    SELECT id, name, queue, CASE WHEN args_size <= {MAX_PAYLOAD} THEN args::text END, reason,
        errors::text
    FROM {SCHEMA}.tasks WHERE id = ANY($ids::bigint[])
""")

_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def enqueue_dead_letters(tx: QueryExecutor, rows: Sequence[LockedTaskRow]) -> None:
    """Insert a dead letter for each archived row that declares one, in batches bounded in bytes."""
    targets = {row.id: target for row in rows if (target := load_options(row.options).dead_letter)}
    for ids in split_into_batches(tx.run(_SELECT_SIZES, ids=list(targets)) if targets else ()):
        dead_letters: list[InsertParams] = []
        for id, name, queue, args, reason, errors in tx.run(_SELECT_CONTENTS, ids=ids):
            target = targets[id]
            letter = {"id": id, "name": name, "queue": queue, "args": _sanitize_arguments(args)}
            letter |= {"reason": reason, "errors": msgspec.Raw(errors)}
            task = build_new_task_by_name(target.name, {"queue": target.queue})
            dead_letters.append((task, dump_json({target.parameter: letter})))
        insert_tasks(tx, dead_letters)


def _sanitize_arguments(text: str | None) -> dict[str, msgspec.Raw | str]:
    """Return the arguments in `text`, with a placeholder for each one that does not decode."""
    try:
        arguments = _split_object(text or "{}")
    except ValueError, RecursionError:
        return {}
    return {name: _sanitize_value(value) for name, value in arguments.items() if "\0" not in name}


def _sanitize_value(value: msgspec.Raw) -> msgspec.Raw | str:
    try:
        if not has_plain_types([load(value)]):
            raise RecursionError
    except RecursionError:
        return f"<not decodable: nested more than {MAX_DEPTH} levels deep>"
    except ValueError as error:
        return f"<not decodable: {error}>"
    return "<not decodable: contains NUL>" if has_nul(bytes(value).decode()) else value
