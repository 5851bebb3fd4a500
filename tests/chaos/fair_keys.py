"""The chaos run's tasks with fair keys, which compete with its other tasks for the same limit."""

from tests.chaos import jobs

TENANT_COUNT = 5

# `metadata` holds the key that was enqueued.
_WRONG_KEYS = """
    SELECT task.id FROM pgtasks.tasks task
    LEFT JOIN pgtasks.tasks parent ON parent.id = task.parent_id
    WHERE task.fair_key IS DISTINCT FROM coalesce(task.metadata ->> 'tenant', parent.fair_key)
"""
_UNCOMPLETED = "SELECT id FROM pgtasks.tasks WHERE fair_key IS NOT NULL AND state <> 'completed'"


def build_calls(batch, random_generator):
    tasks = [jobs.parent, jobs.flaky_task, jobs.limited_task.using(limit=jobs.LIMIT)]
    tasks += [jobs.bulk] * 6
    tenants = [f"tenant {random_generator.randrange(TENANT_COUNT)}" for _ in tasks]
    return [
        task.using(fair_key=tenant, metadata={"tenant": tenant}).bind(batch)
        for task, tenant in zip(tasks, tenants, strict=True)
    ]


def run_checks(query):
    return {
        "every task has its own or its parent's fair key": query(_WRONG_KEYS),
        "no fair key starved": query(_UNCOMPLETED),
    }
