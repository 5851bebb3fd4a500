"""Add what 0.2 stores. Nothing is renamed, so programs that use 0.1.0 keep running."""

from collections.abc import Callable

revision = "0002"
down_revision = "0001"

# `{schema}` is the quoted schema name, and `{channel}` the same name as a string literal.

# The tasks without a fair key sort last, in one range that a scan reads without passing any other.
_FAIR_GROUP = "coalesce('+' || fair_key, '~')"

# Fault isolation.
_ISOLATION_UPGRADE: list[str] = [
    # Items that a job skips until `retry_at`. `item` is a task id, a key or a name.
    """
    CREATE TABLE {schema}.quarantine (
        job text COLLATE "C",
        item text COLLATE "C",
        batch_size integer NOT NULL,
        failure_count integer NOT NULL,
        error text,
        first_failed_at timestamptz NOT NULL,
        last_failed_at timestamptz NOT NULL,
        retry_at timestamptz NOT NULL,
        PRIMARY KEY (job, item)
    )
    """
]
_ISOLATION_DOWNGRADE: list[str] = ["DROP TABLE {schema}.quarantine"]

# Promotion, option resolution and admission.
_WAITING_INDEX = """
    CREATE INDEX tasks_waiting ON {schema}.tasks (
        waits_for, state, (CASE WHEN waits_for ^@ 'limit:' THEN WAIT_QUEUE ELSE '' END),
        (CASE WHEN waits_for ^@ 'limit:' THEN -priority ELSE 0 END), LAST_COLUMNS
    ) WHERE waits_for IS NOT NULL
"""
# Tasks with several limits have a wait queue for each set of limit keys.
_WAIT_QUEUE = """queue || ',' || name || CASE WHEN gates[cardinality(gates) - 1] ^@ 'limit:'
    THEN chr(10) || hash_array_extended(CASE
        WHEN gates[1] ^@ 'limit:' THEN gates WHEN gates[2] ^@ 'limit:' THEN gates[2:] ELSE gates[3:]
    END, 0)::text ELSE '' END"""
_ADMISSION_UPGRADE: list[str] = [
    # A worker of 0.1.0 reads its holders from `gates.ledger`, so it cannot admit tasks any more.
    """
    IF EXISTS (SELECT FROM {schema}.workers WHERE heartbeat_at + lease > clock_timestamp()) THEN
        RAISE object_in_use USING MESSAGE = 'workers or consumers of pgtasks 0.1.0 hold a lease ('
            || (
                SELECT string_agg(host || ' pid ' || pid, ', ') FROM {schema}.workers
                WHERE heartbeat_at + lease > now()
            ) || '): stop them, migrate, and then start those of 0.2';
    END IF
    """,
    "ALTER TABLE {schema}.tasks ADD costs integer[]",
    "DROP INDEX {schema}.tasks_waiting",
    _WAITING_INDEX.replace("WAIT_QUEUE", _WAIT_QUEUE).replace(
        "LAST_COLUMNS", f"(CASE WHEN waits_for ^@ 'limit:' THEN {_FAIR_GROUP} ELSE '' END), id"
    ),
    # The tasks that each lane, limit or debounce key has admitted. `admitted_at` is a Unix time.
    """
    CREATE TABLE {schema}.key_holders (
        task_id bigint NOT NULL,
        admitted_at double precision NOT NULL,
        cost integer NOT NULL DEFAULT 1,
        is_started boolean NOT NULL DEFAULT false,
        key text COLLATE "C" NOT NULL,
        PRIMARY KEY (key, is_started, task_id)
    ) WITH (autovacuum_vacuum_scale_factor = 0)
    """,
    # From here on `gates` has rows only for limits, with the columns of `LimitState`.
    """
    ALTER TABLE {schema}.gates
    ADD concurrency integer, ADD rate integer, ADD per double precision, ADD values_task_id bigint,
    ADD held_cost bigint, ADD unstarted_cost bigint, ADD unstarted_count integer,
    ADD rate_window double precision[], ADD next_check_at double precision,
    ADD is_congested boolean NOT NULL DEFAULT true, ADD sole_wait_queue text,
    ADD wait_queue_cursor text NOT NULL DEFAULT ''
    """,
    """
    INSERT INTO {schema}.key_holders (key, task_id, admitted_at)
    SELECT gates.key, holder.key::bigint, holder.value::float8
    FROM {schema}.gates, json_each_text(ledger::json -> 'holders') AS holder
    """,
    "INSERT INTO {schema}.knocks (key) SELECT key FROM {schema}.gates",
    "DELETE FROM {schema}.gates WHERE NOT key ^@ 'limit:'",
    """
    UPDATE {schema}.gates SET
        concurrency = (ledger::json -> 'limit' ->> 'concurrency')::integer,
        rate = (ledger::json -> 'limit' ->> 'rate')::integer,
        per = coalesce((ledger::json -> 'limit' ->> 'per')::float8, 1),
        values_task_id = coalesce((ledger::json ->> 'limit_from')::bigint, 0),
        (held_cost, unstarted_cost, unstarted_count) = (
            SELECT count(*), count(*), count(*) FROM json_each(ledger::json -> 'holders')
        ),
        rate_window = (
            SELECT array_agg(ARRAY[(bucket ->> 0)::float8, (bucket ->> 1)::float8])
            FROM json_array_elements(ledger::json -> 'spent') AS bucket
        ),
        ledger = NULL
    """,
    # This also makes every admission fail in a worker of 0.1.0 that is started later.
    "ALTER TABLE {schema}.gates ALTER held_cost SET NOT NULL",
    """
    CREATE TABLE {schema}.limit_overrides (
        key text COLLATE "C" PRIMARY KEY,
        concurrency integer CHECK (concurrency > 0),
        rate integer CHECK (rate > 0),
        per double precision CHECK (per > 0),
        paused_until timestamptz
    )
    """,
    # These serve a backlog by queue and priority. `coalesce` hides each predicate from the
    # planner, so that a statement which repeats it can use no other partial index.
    """
    CREATE INDEX tasks_due_by_queue ON {schema}.tasks (queue, priority, run_at)
    WHERE coalesce(state <= 'retry', false)
    """,
    """
    CREATE INDEX tasks_unresolved ON {schema}.tasks (
        name,
        (CASE WHEN gates[1] ^@ 'lane:' THEN gates[1] WHEN gates[2] ^@ 'lane:' THEN gates[2]
            ELSE '' END),
        queue, priority, id
    ) WHERE coalesce(state = 'pending' AND waits_for ^@ 'handler:', false)
    """,
    """
    ALTER TABLE {schema}.knocks
    ADD queue text COLLATE "C" NOT NULL DEFAULT '', ADD priority integer NOT NULL DEFAULT 0
    """,
    "CREATE INDEX knocks_by_queue ON {schema}.knocks (queue, priority, key, due_at)",
    # `lane_prefix` is NULL if the handler declares no lane.
    """
    CREATE TABLE {schema}.declared_keys (
        name text COLLATE "C" PRIMARY KEY,
        lane_prefix text COLLATE "C",
        is_debounced boolean NOT NULL
    )
    """,
    # The declared lane of a task whose option resolution has failed.
    'ALTER TABLE {schema}.quarantine ADD lane_key text COLLATE "C"',
]
_ADMISSION_DOWNGRADE: list[str] = [
    "ALTER TABLE {schema}.quarantine DROP lane_key",
    "DROP TABLE {schema}.declared_keys",
    "ALTER TABLE {schema}.knocks DROP queue, DROP priority",
    "DROP INDEX {schema}.tasks_unresolved",
    "DROP INDEX {schema}.tasks_due_by_queue",
    "DROP TABLE {schema}.limit_overrides",
    "ALTER TABLE {schema}.gates ALTER held_cost DROP NOT NULL",
    """
    INSERT INTO {schema}.gates (key) SELECT key FROM {schema}.key_holders ON CONFLICT DO NOTHING
    """,
    """
    UPDATE {schema}.gates SET ledger = json_build_object(
        'holders', (
            SELECT coalesce(json_object_agg(task_id, admitted_at), json_build_object())
            FROM {schema}.key_holders WHERE key_holders.key = gates.key
        ),
        'limit', CASE WHEN concurrency IS NOT NULL OR rate IS NOT NULL THEN json_build_object(
            'key', substr(key, 7), 'concurrency', concurrency, 'rate', rate, 'per', per
        ) END,
        'limit_from', coalesce(values_task_id, 0),
        'spent', coalesce(to_json(rate_window), json_build_array())
    )::text
    """,
    "INSERT INTO {schema}.knocks (key) SELECT key FROM {schema}.gates",
    """
    ALTER TABLE {schema}.gates
    DROP concurrency, DROP rate, DROP per, DROP values_task_id, DROP held_cost, DROP unstarted_cost,
    DROP unstarted_count, DROP rate_window, DROP next_check_at, DROP is_congested,
    DROP sole_wait_queue, DROP wait_queue_cursor
    """,
    "DROP TABLE {schema}.key_holders",
    "DROP INDEX {schema}.tasks_waiting",
    _WAITING_INDEX.replace("WAIT_QUEUE", "queue || ',' || name").replace("LAST_COLUMNS", "id"),
    "ALTER TABLE {schema}.tasks DROP costs",
]

# Retention and schedules.
_RETENTION_UPGRADE: list[str] = [
    # One row for each release of an app: its task names, its bounds in seconds and rows, and the
    # workers that run it. 'Infinity' is no bound.
    """
    CREATE TABLE {schema}.retentions (
        id text PRIMARY KEY,
        names text[] COLLATE "C" NOT NULL DEFAULT ARRAY[]::text[],
        completed float8 NOT NULL DEFAULT 'Infinity',
        archived float8 NOT NULL DEFAULT 'Infinity',
        max_completed float8 NOT NULL DEFAULT 'Infinity',
        max_archived float8 NOT NULL DEFAULT 'Infinity',
        worker_ids bigint[] NOT NULL DEFAULT ARRAY[]::bigint[],
        recorded_at timestamptz NOT NULL DEFAULT statement_timestamp()
    )
    """,
    # Stands for the apps that ran 0.1.0, until each has started and recorded its own retention.
    """
    INSERT INTO {schema}.retentions (id) SELECT 'upgrade'
    WHERE EXISTS (SELECT FROM {schema}.tasks) OR EXISTS (SELECT FROM {schema}.workers)
    """,
    # The run that stored `saved_state`.
    "ALTER TABLE {schema}.schedules ADD state_task_id bigint",
    """
    UPDATE {schema}.schedules s SET state_task_id = (
        SELECT max(task_id) FROM {schema}.schedule_runs WHERE schedule = s.name AND NOT EXISTS (
            SELECT FROM {schema}.tasks
            WHERE id = task_id AND (finished_at IS NULL OR started_at IS NULL)
        )
    ) WHERE saved_state IS NOT NULL
    """,
]
_RETENTION_DOWNGRADE: list[str] = [
    "ALTER TABLE {schema}.schedules DROP state_task_id",
    "DROP TABLE {schema}.retentions",
]

# Workflows.
_WORKFLOW_UPGRADE = [
    "ALTER TABLE {schema}.links ADD COLUMN argument_checksums text",
    "ALTER TABLE {schema}.tasks ADD has_compensations boolean",
    # `ordinal` is the order of storing, and 0 for existing steps, so the table is not rewritten.
    # `revision` invalidates cached steps. `compensation_id` is the task that a step has enqueued.
    """
    ALTER TABLE {schema}.steps
    ADD ordinal bigint NOT NULL DEFAULT 0, ADD revision integer NOT NULL DEFAULT 0,
    ADD nested_keys json, ADD compensation_id bigint
    """,
    "ALTER TABLE {schema}.steps ALTER ordinal DROP DEFAULT",
    "ALTER TABLE {schema}.steps ALTER ordinal ADD GENERATED BY DEFAULT AS IDENTITY",
    # The predicate keeps lookups by key from using this index.
    "CREATE INDEX steps_by_ordinal ON {schema}.steps (task_id, ordinal) WHERE ordinal > 0",
]
_WORKFLOW_DOWNGRADE = [
    "DELETE FROM {schema}.steps WHERE kind IN ('compensation', 'patch')",
    """
    ALTER TABLE {schema}.steps
    DROP ordinal, DROP revision, DROP nested_keys, DROP compensation_id
    """,
    "ALTER TABLE {schema}.tasks DROP has_compensations",
    "ALTER TABLE {schema}.links DROP COLUMN argument_checksums",
]

# Fair keys.
_READY_INDEX = """
    CREATE INDEX tasks_ready ON {schema}.tasks (queue, (-priority), READY_ORDER)
    WITH (deduplicate_items = off) WHERE state = 'pending' AND waits_for IS NULL
"""
_FAIRNESS_UPGRADE: list[str] = [
    'ALTER TABLE {schema}.tasks ADD fair_key text COLLATE "C"',
    "ALTER TABLE {schema}.gates ADD fair_cursors text",
    "DROP INDEX {schema}.tasks_ready",
    _READY_INDEX.replace("READY_ORDER", f"{_FAIR_GROUP}, run_at, id"),
    """
    CREATE TABLE {schema}.fair_weights (
        key text COLLATE "C" PRIMARY KEY CHECK (key <> ''),
        weight double precision NOT NULL CHECK (weight BETWEEN 0.001 AND 1000)
    )
    """,
]
_FAIRNESS_DOWNGRADE: list[str] = [
    "DROP TABLE {schema}.fair_weights",
    "DROP INDEX {schema}.tasks_ready",
    _READY_INDEX.replace("READY_ORDER", "run_at, id"),
    "ALTER TABLE {schema}.gates DROP fair_cursors",
    "ALTER TABLE {schema}.tasks DROP fair_key",
]

# Batch handlers.
_BATCH_UPGRADE: list[str] = []
_BATCH_DOWNGRADE: list[str] = []

# Start timeouts and `debounce_max_wait`.
_TIMEOUT_UPGRADE: list[str] = [
    "ALTER TABLE {schema}.tasks ADD start_deadline timestamptz, ADD burst_started_at timestamptz",
    "DROP INDEX {schema}.tasks_deadline",
    """
    CREATE INDEX tasks_deadline ON {schema}.tasks (least(deadline, start_deadline))
    WHERE (deadline IS NOT NULL OR start_deadline IS NOT NULL) AND state < 'active'
    """,
    # Serves a backlog by queue and priority, as `tasks_due_by_queue` does.
    """
    CREATE INDEX tasks_deadline_by_queue
    ON {schema}.tasks (queue, priority, least(deadline, start_deadline))
    WHERE coalesce((deadline IS NOT NULL OR start_deadline IS NOT NULL) AND state < 'active', false)
    """,
]
_TIMEOUT_DOWNGRADE: list[str] = [
    "DROP INDEX {schema}.tasks_deadline_by_queue, {schema}.tasks_deadline",
    "ALTER TABLE {schema}.tasks DROP start_deadline, DROP burst_started_at",
    """
    CREATE INDEX tasks_deadline ON {schema}.tasks (deadline)
    WHERE deadline IS NOT NULL AND state < 'active'
    """,
]

# Signals.
_SIGNAL_UPGRADE: list[str] = [
    # `is_detached` is NULL unless `ctx.start_child` created the child.
    """
    ALTER TABLE {schema}.links ADD is_awaited boolean NOT NULL DEFAULT true,
    ADD is_detached boolean, ADD finished_at timestamptz
    """,
    # Unread signals. No table here has a foreign key, whose lock would make claims skip the task.
    """
    CREATE TABLE {schema}.signals (
        id bigint GENERATED ALWAYS AS IDENTITY,
        task_id bigint NOT NULL,
        created_at timestamptz NOT NULL DEFAULT statement_timestamp(),
        size integer NOT NULL,
        name text COLLATE "C" NOT NULL,
        value json NOT NULL,
        digest bytea,
        PRIMARY KEY (task_id, name, id) INCLUDE (size)
    ) WITH (autovacuum_vacuum_scale_factor = 0)
    """,
    # `digest` covers the signal's name and the key. `task_id` follows a replaced duplicate, while
    # `addressee_id` is constant, so that a worker never waits for a sender's uncommitted key.
    """
    CREATE TABLE {schema}.signal_keys (
        addressee_id bigint,
        task_id bigint NOT NULL,
        digest bytea,
        PRIMARY KEY (addressee_id, digest)
    )
    """,
    "CREATE INDEX signal_keys_task ON {schema}.signal_keys (task_id, digest)",
    # The tasks that a worker has found to be at a limit of unread signals.
    "CREATE TABLE {schema}.signal_overflows (task_id bigint PRIMARY KEY)",
    """
    CREATE TABLE {schema}.waits (
        task_id bigint PRIMARY KEY,
        timeout_at timestamptz,
        key text COLLATE "C" NOT NULL,
        blocked_on text NOT NULL,
        targets json NOT NULL
    )
    """,
    """
    CREATE TABLE {schema}.task_requests (
        request_id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        task_id bigint NOT NULL,
        due_at timestamptz NOT NULL DEFAULT statement_timestamp(),
        retry_count integer NOT NULL DEFAULT 0,
        kind text NOT NULL DEFAULT 'check'
    ) WITH (autovacuum_vacuum_scale_factor = 0)
    """,
    "CREATE INDEX task_requests_due ON {schema}.task_requests (due_at)",
    "CREATE INDEX task_requests_task ON {schema}.task_requests (task_id)",
    "CREATE INDEX task_requests_cancel ON {schema}.task_requests (task_id) WHERE kind = 'cancel'",
    # `status` is 'sent', 'duplicate', 'not_found' or 'full'. A SERIALIZABLE sender reads a worker's
    # count, because reading `signals` would make concurrent senders abort each other.
    """
    CREATE FUNCTION {schema}.try_send_signal(
        task_id bigint, name text, value text DEFAULT NULL, idempotency_key text DEFAULT NULL,
        notify boolean DEFAULT true, OUT status text, OUT message text
    ) LANGUAGE plpgsql SET enable_seqscan = off AS $function$
    #variable_conflict use_variable
    DECLARE
        payload text := coalesce(value, 'null');
        key_digest bytea := sha256(convert_to(name || chr(10) || idempotency_key, 'UTF8'));
        is_serializable boolean := current_setting('transaction_isolation') = 'serializable';
        problem text := CASE
            WHEN task_id IS NULL THEN 'task_id must not be NULL'
            WHEN coalesce(name, '') !~ '^\\S(.*\\S)?$' OR name ~ '[[:cntrl:]]' OR length(name) > 200
                THEN 'name must be 1 to 200 printable characters, not ' || quote_nullable(name)
            WHEN idempotency_key !~ '\\S' THEN 'idempotency_key must not be blank'
            WHEN octet_length(payload) > 8388608
                THEN 'value takes ' || octet_length(payload) || ' bytes; the limit is 8388608'
            WHEN payload::jsonb IS NULL THEN 'value must be JSON'
        END;
        task record;
        is_full boolean;
    BEGIN
        IF problem IS NOT NULL THEN
            RAISE invalid_parameter_value USING MESSAGE = 'pgtasks.send_signal: ' || problem;
        END IF;
        WITH RECURSIVE chain(id, next_id) AS (
            SELECT NULL::bigint, task_id
            UNION
            SELECT c.next_id,
                (SELECT s.successor_id FROM {schema}.successors s WHERE s.task_id = c.next_id)
            FROM chain c WHERE c.next_id IS NOT NULL
        )
        SELECT t.id, t.state, t.finished_at, (
            SELECT true FROM {schema}.successors s WHERE s.successor_id = t.id LIMIT 1
        ) AS is_successor
        INTO task FROM {schema}.tasks t WHERE t.id = (SELECT id FROM chain WHERE next_id IS NULL);
        IF NOT FOUND THEN
            status := 'not_found';
            message := 'there is no task ' || task_id
                || ': its transaction has not committed, or it has been pruned or deleted';
            RETURN;
        END IF;
        IF is_serializable THEN
            is_full := EXISTS (SELECT FROM {schema}.signal_overflows o WHERE o.task_id = task.id);
        ELSE
            SELECT count(*) >= 10000 OR sum(s.size) + octet_length(payload) > 16777216
            INTO is_full FROM {schema}.signals s WHERE s.task_id = task.id;
        END IF;
        IF task.finished_at IS NOT NULL THEN
            status := 'not_found';
            message := 'task ' || task.id || ' is ' || task.state
                || ', and only an unfinished task can receive signal ' || quote_literal(name);
        ELSIF is_full THEN
            status := 'full';
            message := 'signal ' || quote_literal(name) || ' would take task ' || task.id
                || ' past 10000 unread signals or 16777216 unread bytes: '
                || 'send it again after the task has received some';
        END IF;
        IF key_digest IS NOT NULL AND (status IS NOT NULL OR task.is_successor) THEN
            PERFORM FROM {schema}.signal_keys k WHERE k.task_id = task.id AND k.digest = key_digest;
            IF FOUND THEN
                status := 'duplicate';
                message := NULL;
            END IF;
        END IF;
        IF status IS NOT NULL THEN
            RETURN;
        END IF;
        IF key_digest IS NOT NULL THEN
            -- ON CONFLICT would fail for a key that committed after the caller's snapshot.
            BEGIN
                INSERT INTO {schema}.signal_keys VALUES (task.id, task.id, key_digest);
            EXCEPTION WHEN unique_violation THEN
                status := 'duplicate';
                RETURN;
            END;
        END IF;
        INSERT INTO {schema}.signals (task_id, name, size, value, digest)
        VALUES (task.id, name, octet_length(payload), payload::json, key_digest);
        INSERT INTO {schema}.task_requests (task_id, kind)
        VALUES (task.id, CASE WHEN is_serializable THEN 'count' ELSE 'check' END);
        IF notify THEN
            PERFORM {schema}.wake_workers('');
        END IF;
        status := 'sent';
    END
    $function$
    """,
    """
    CREATE FUNCTION {schema}.send_signal(
        task_id bigint, name text, value text DEFAULT NULL, idempotency_key text DEFAULT NULL,
        notify boolean DEFAULT true
    ) RETURNS boolean LANGUAGE plpgsql AS $function$
    DECLARE
        result record := {schema}.try_send_signal(task_id, name, value, idempotency_key, notify);
    BEGIN
        IF result.message IS NOT NULL THEN
            RAISE USING MESSAGE = 'pgtasks.send_signal: ' || result.message, ERRCODE = CASE
                WHEN result.status = 'full' THEN 'program_limit_exceeded' ELSE 'no_data_found'
            END;
        END IF;
        RETURN result.status = 'sent';
    END
    $function$
    """,
    # A bare string literal resolves to the text form above; these take built JSON.
    *(
        f"""
        CREATE FUNCTION {{schema}}.send_signal(
            task_id bigint, name text, value {json_type}, idempotency_key text DEFAULT NULL,
            notify boolean DEFAULT true
        ) RETURNS boolean LANGUAGE sql AS $function$
            SELECT {{schema}}.send_signal(task_id, name, value::text, idempotency_key, notify)
        $function$
        """
        for json_type in ("json", "jsonb")
    ),
]
_SIGNAL_DOWNGRADE: list[str] = [
    *(
        f"DROP FUNCTION {{schema}}.send_signal(bigint, text, {value_type}, text, boolean)"
        for value_type in ("json", "jsonb", "text")
    ),
    "DROP FUNCTION {schema}.try_send_signal",
    "DROP TABLE {schema}.task_requests, {schema}.waits, {schema}.signal_overflows",
    "DROP TABLE {schema}.signal_keys, {schema}.signals",
    "ALTER TABLE {schema}.links DROP is_awaited, DROP is_detached, DROP finished_at",
]

# Streams and subscriptions.
_STREAM_UPGRADE: list[str] = [
    # Set by a client that waits for the task's result or stream.
    "ALTER TABLE {schema}.tasks ADD is_watched boolean",
    # `sequence` numbers the writes under `token`. `total_size` includes all earlier items.
    """
    CREATE TABLE {schema}.stream_items (
        task_id bigint,
        token bigint NOT NULL,
        position integer,
        sequence integer NOT NULL,
        attempt integer NOT NULL,
        total_size integer NOT NULL,
        value json NOT NULL,
        PRIMARY KEY (task_id, position)
    )
    """,
    # One row for each version of a subscriber's declaration. `name_patterns` are for LIKE.
    """
    CREATE TABLE {schema}.subscriptions (
        name text COLLATE "C",
        digest text COLLATE "C",
        aliases text[] COLLATE "C" NOT NULL,
        kinds text[] NOT NULL,
        name_patterns text[] COLLATE "C" NOT NULL,
        parameter text NOT NULL,
        queue text COLLATE "C" NOT NULL,
        app_names text[] COLLATE "C" NOT NULL,
        worker_ids bigint[] NOT NULL,
        declared_at timestamptz NOT NULL DEFAULT statement_timestamp(),
        renewed_at timestamptz NOT NULL DEFAULT statement_timestamp(),
        PRIMARY KEY (name, digest)
    )
    """,
]
_STREAM_DOWNGRADE: list[str] = [
    "DROP TABLE {schema}.subscriptions",
    "DROP TABLE {schema}.stream_items",
    "ALTER TABLE {schema}.tasks DROP is_watched",
]


def _apply_lock_timeout(statements: list[str]) -> list[str]:
    """A migration that waits for a table lock would block every enqueue behind it."""
    return [
        "PERFORM set_config('pgtasks.lock_timeout', current_setting('lock_timeout'), true)",
        "SET LOCAL lock_timeout = '5s'",
        *statements,
        # The transaction may belong to the user's own migration.
        "PERFORM set_config('lock_timeout', current_setting('pgtasks.lock_timeout'), true)",
    ]


UPGRADE = _apply_lock_timeout(
    [
        *_ISOLATION_UPGRADE,
        *_FAIRNESS_UPGRADE,
        *_ADMISSION_UPGRADE,
        *_RETENTION_UPGRADE,
        *_WORKFLOW_UPGRADE,
        *_BATCH_UPGRADE,
        *_TIMEOUT_UPGRADE,
        *_SIGNAL_UPGRADE,
        *_STREAM_UPGRADE,
    ]
)
DOWNGRADE = _apply_lock_timeout(
    [
        *_STREAM_DOWNGRADE,
        *_SIGNAL_DOWNGRADE,
        *_TIMEOUT_DOWNGRADE,
        *_BATCH_DOWNGRADE,
        *_WORKFLOW_DOWNGRADE,
        *_RETENTION_DOWNGRADE,
        *_ADMISSION_DOWNGRADE,
        *_FAIRNESS_DOWNGRADE,
        *_ISOLATION_DOWNGRADE,
    ]
)


def upgrade(run: Callable[[list[str]], None]) -> None:
    """Apply this revision."""
    run(UPGRADE)


def downgrade(run: Callable[[list[str]], None]) -> None:
    """Revert this revision."""
    run(DOWNGRADE)
