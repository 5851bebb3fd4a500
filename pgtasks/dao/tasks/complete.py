"""The fast path: completions that affect only their own rows and admission keys."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from string.templatelib import Template

from pgtasks.dao.flow_control.requests import insert_requests_for_all_keys
from pgtasks.dao.fragments import NOW
from pgtasks.dao.statistics import build_activity_insert, dump_timing_samples
from pgtasks.dao.subscriptions import HAS_NO_COMPLETION_SUBSCRIBER
from pgtasks.dao.watches import notify_watchers
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json, format_array_literal
from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.outcomes import NO_RESULT, Completed


def _build_completion_statement(
    write_clause: Template, condition: Template = t"", side_effect: Template = t""
) -> Statement:
    """The statement returns the row count, and each (id, token) if that is below `$task_count`."""
    return Statement(t"""
        WITH completed AS (
            {write_clause} json_to_recordset($claims::text::json) claim(token bigint, ids bigint[])
            WHERE t.id = ANY(claim.ids) AND t.token = claim.token AND t.cancelling IS NULL
                AND {HAS_NO_COMPLETION_SUBSCRIBER} {condition}
            RETURNING t.id, claim.token, t.queue, t.priority, false AS failed, t.gates,
                {notify_watchers(t"true")}
        ), counted AS ({build_activity_insert(t"completed")}), {side_effect}
        requested AS ({insert_requests_for_all_keys(t"completed", options=t"NULL")})
        SELECT id, token FROM completed
        WHERE (SELECT count(*) FROM completed) < $task_count::integer
        UNION ALL
        SELECT NULL, count(*) FROM completed
    """)


_COMPLETE_AND_RETAIN = _build_completion_statement(t"""
    UPDATE {SCHEMA}.tasks t
    SET state = 'completed', token = NULL, finished_at = {NOW}, updated_at = {NOW},
        result = CASE WHEN $results::text IS NOT NULL THEN
            (SELECT $results::text::jsonb) -> claim.token::text ->> t.id::text
        END::json
    FROM
""")
_COMPLETE_AND_DELETE = _build_completion_statement(t"DELETE FROM {SCHEMA}.tasks t USING")

_FROM_RECEIPT = t"FROM {SCHEMA}.receipts WHERE task_id = t.id"
_COMPLETE_FROM_RECEIPTS = _build_completion_statement(
    t"""UPDATE {SCHEMA}.tasks t
    SET state = 'completed', token = NULL, finished_at = {NOW}, updated_at = {NOW},
        result = (SELECT result {_FROM_RECEIPT})
    FROM""",
    t"AND (SELECT true {_FROM_RECEIPT})",
    t"""popped AS (
        DELETE FROM {SCHEMA}.receipts WHERE task_id = ANY(ARRAY(SELECT id FROM completed))
    ),""",
)


def complete_tasks(
    db: QueryExecutor, tasks: Sequence[ClaimedTask], *, retain_completed: bool
) -> list[ClaimedTask]:
    """active -> completed, where the token matches, with no cancellation request or subscriber.

    Delete the rows unless `retain_completed` is true. Return the tasks that did not match.
    """
    results: dict[int, dict[int, str]] = defaultdict(dict)
    for task in tasks:
        outcome = task.outcome
        if outcome is not NO_RESULT and isinstance(outcome, Completed) and outcome.result:
            results[task.token][task.id] = outcome.result
    statement = _COMPLETE_AND_RETAIN if retain_completed else _COMPLETE_AND_DELETE
    return _run_completion(db, statement, tasks, dump_json(results) if results else None)


def apply_transactional_completions(
    db: QueryExecutor, tasks: Sequence[ClaimedTask]
) -> list[ClaimedTask]:
    """Like `complete_tasks`, for those of `tasks` whose `ctx.complete` has committed."""
    return _run_completion(db, _COMPLETE_FROM_RECEIPTS, tasks, None)


def _run_completion(
    db: QueryExecutor, statement: Statement, tasks: Sequence[ClaimedTask], results: str | None
) -> list[ClaimedTask]:
    claims = [
        {"token": token, "ids": format_array_literal([task.id for task in claim])}
        for token, claim in groupby(tasks, attrgetter("token"))
    ]
    rows = db.run(
        statement,
        claims=dump_json(claims),
        task_count=len(tasks),
        results=results,
        samples=dump_timing_samples(tasks),
    )
    matched = {(id, token) for id, token in rows}
    if (None, len(tasks)) in matched:
        return []
    return [task for task in tasks if (task.id, task.token) not in matched]
