"""The upper bound: a psycopg loop that claims, calls and completes, and has no other feature."""

from time import monotonic

import psycopg

from benchmarks.timestamps import open_handler_timestamps

timestamps = open_handler_timestamps()

SCHEMA = """
    CREATE TABLE jobs (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        state text NOT NULL DEFAULT 'pending',
        args json NOT NULL
    );
    CREATE INDEX ON jobs (id) WHERE state = 'pending'
"""
CLAIM = """
    UPDATE jobs SET state = 'active' WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM jobs WHERE state = 'pending' AND id > %s
        ORDER BY id LIMIT 1000 FOR UPDATE SKIP LOCKED
    )) RETURNING id, (args->>'n')::integer
"""
COMPLETE = "UPDATE jobs SET state = 'completed' WHERE id = ANY(%s::bigint[])"
ENQUEUE = "WITH job AS (INSERT INTO jobs (args) VALUES (%s)) SELECT pg_notify('jobs', '')"


class Adapter:
    async def connect(self, url: str) -> None:
        self.connection = psycopg.connect(url, autocommit=True)

    async def install(self) -> None:
        self.connection.execute(SCHEMA)

    async def enqueue(self, n: int) -> None:
        self.connection.execute(ENQUEUE, [f'{{"n":{n}}}'])

    async def enqueue_many(self, numbers: range) -> None:
        with self.connection.cursor().copy("COPY jobs (args) FROM STDIN") as copy:
            copy.write("".join(f'{{"n":{n}}}\n' for n in numbers))

    async def work(self) -> None:
        execute = self.connection.execute
        execute("SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off; LISTEN jobs")
        last = 0
        while True:
            if rows := execute(CLAIM, [last]).fetchall():
                for _, n in rows:
                    timestamps[n] = monotonic()
                execute(COMPLETE, ["{" + ",".join(str(id) for id, _ in rows) + "}"])
                last = max(rows)[0]
            else:
                list(self.connection.notifies(timeout=1, stop_after=1))
