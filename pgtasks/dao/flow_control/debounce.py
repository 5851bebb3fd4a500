"""`debounce_max_wait`: the bound on how long a burst of enqueues postpones its run."""

from collections.abc import Collection, Mapping

from pgtasks.dao.fragments import NOW, choose_waiting_state
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.model.options import load_options
from pgtasks.model.transitions import LockedTaskRow

_CAP_DUE_TIMES = Statement(t"""
    WITH bursts AS MATERIALIZED (
        SELECT id, max_wait, (
            SELECT min(coalesce(burst_started_at, created_at)) FROM {SCHEMA}.tasks
            WHERE id = ANY(burst.member_ids)
        ) AS first_enqueued_at
        FROM json_to_recordset($bursts::text::json)
        AS burst(id bigint, member_ids bigint[], max_wait float8)
    )
    UPDATE {SCHEMA}.tasks t SET burst_started_at = first_enqueued_at, updated_at = {NOW},
        (run_at, start_deadline, state) = (
            SELECT due_at, start_deadline - (run_at - due_at),
                {choose_waiting_state(t"due_at", t"waits_for", t"gates")}
            FROM least(run_at, greatest(first_enqueued_at + max_wait * interval '1 s', {NOW}))
            AS due_at
        )
    FROM bursts WHERE t.id = ANY(ARRAY[bursts.id])
""")


def apply_max_waits(
    tx: QueryExecutor,
    rows: Mapping[int, LockedTaskRow],
    duplicates: Collection[tuple[LockedTaskRow, int]],
) -> None:
    """scheduled -> scheduled earlier, or blocked, for each successor with `debounce_max_wait`.

    A successor inherits the first enqueue time of its `duplicates`, and is due at most that long
    after it. Its key is checked again by then, because a task requests admission when it is due.
    `rows` has the locked successors.
    """
    member_ids: dict[int, list[int]] = {}
    for row, successor_id in duplicates:
        member_ids.setdefault(successor_id, [successor_id]).append(row.id)
    bursts = [
        {"id": id, "member_ids": ids, "max_wait": max_wait}
        for id, ids in member_ids.items()
        if (max_wait := load_options(rows[id].options).debounce_max_wait)
    ]
    if bursts:
        tx.run(_CAP_DUE_TIMES, bursts=dump_json(bursts))
