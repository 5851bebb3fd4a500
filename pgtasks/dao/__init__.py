"""All SQL on pgtasks' tables, one module for each concern.

Three rules hold throughout:

- A transaction never waits for a task's row lock. It locks with SKIP LOCKED and retries the other
  rows, so no lock order is needed. (`tasks.complete` waits, but holds no other lock.)
- A caller's transaction only inserts, so workers and callers cannot block or abort each other.
- A statement has one good plan, whatever the statistics say. Sessions disable the other plan
  types, lookups by id repeat no partial index's predicate, and joins are written
  `id = ANY(ARRAY[other])`, which the planner cannot reorder into a scan of the whole table.
"""
