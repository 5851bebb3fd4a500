-- Written by create_dump.py under pgtasks 0.1.0. Do not edit.
SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA pgtasks;
COMMENT ON SCHEMA pgtasks IS 'Created by pgtasks';
CREATE TYPE pgtasks.task_state AS ENUM (
    'scheduled',
    'retry',
    'pending',
    'blocked',
    'active',
    'completed',
    'archived',
    'cancelled'
);
CREATE FUNCTION pgtasks.enqueue(name text, args json, queue text DEFAULT NULL::text, priority integer DEFAULT NULL::integer, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone, delay interval DEFAULT NULL::interval, max_attempts integer DEFAULT NULL::integer, metadata json DEFAULT NULL::json, notify boolean DEFAULT true) RETURNS bigint
    LANGUAGE sql
    AS $$
    SELECT "pgtasks".enqueue(
        name, args::text, queue, priority, run_at, delay, max_attempts, metadata::json,
        notify
    )
$$;
CREATE FUNCTION pgtasks.enqueue(name text, args jsonb, queue text DEFAULT NULL::text, priority integer DEFAULT NULL::integer, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone, delay interval DEFAULT NULL::interval, max_attempts integer DEFAULT NULL::integer, metadata jsonb DEFAULT NULL::jsonb, notify boolean DEFAULT true) RETURNS bigint
    LANGUAGE sql
    AS $$
    SELECT "pgtasks".enqueue(
        name, args::text, queue, priority, run_at, delay, max_attempts, metadata::json,
        notify
    )
$$;
CREATE FUNCTION pgtasks.enqueue(name text, args text DEFAULT (json_build_object())::text, queue text DEFAULT NULL::text, priority integer DEFAULT NULL::integer, run_at timestamp with time zone DEFAULT NULL::timestamp with time zone, delay interval DEFAULT NULL::interval, max_attempts integer DEFAULT NULL::integer, metadata json DEFAULT NULL::json, notify boolean DEFAULT true) RETURNS bigint
    LANGUAGE plpgsql
    AS $_$
DECLARE
    moment timestamptz := statement_timestamp();
    due timestamptz := coalesce(run_at, moment + delay, moment);
    problem text := CASE
        WHEN coalesce(name, '') !~ '^\S(.*\S)?$' OR name ~ '[[:cntrl:]]' OR length(name) > 200
            THEN 'name must be 1 to 200 printable characters, not ' || quote_nullable(name)
        WHEN queue !~ '^\S(.*\S)?$' OR queue ~ '[[:cntrl:],=]' OR length(queue) > 200
            THEN 'queue must be 1 to 200 printable characters without "," or "=", not '
                || quote_literal(queue)
        WHEN octet_length(args) > 8388608
            THEN 'args take ' || octet_length(args) || ' bytes; the limit is 8388608'
        WHEN jsonb_typeof(args::jsonb) IS DISTINCT FROM 'object'
            THEN 'args must be a JSON object keyed by parameter name'
        WHEN jsonb_typeof(metadata::jsonb) <> 'object' OR octet_length(metadata::text) > 65536
            THEN 'metadata must be a JSON object of at most 65536 bytes'
        WHEN run_at IS NOT NULL AND delay IS NOT NULL THEN 'give run_at or delay, not both'
        WHEN due NOT BETWEEN '1970-01-01Z' AND '9999-01-01Z'
            THEN 'run_at must be between the years 1970 and 9998, not ' || due
        WHEN max_attempts < 1 THEN 'max_attempts must be 1 or more, not ' || max_attempts
        WHEN priority < -2147483647 THEN 'priority must be -2147483647 or more'
    END;
    task_id bigint;
BEGIN
    IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pgtasks.enqueue: ' || problem;
    END IF;
    INSERT INTO "pgtasks".tasks (
        name, args, args_size, queue, priority, max_attempts, metadata, run_at, created_at,
        updated_at, state, waits_for, options
    ) VALUES (
        name, args::json, octet_length(args), coalesce(queue, 'default'),
        coalesce(priority, 0), coalesce(max_attempts, 20), metadata, due, moment, moment,
        CASE WHEN due > moment THEN 'scheduled' ELSE 'pending' END::"pgtasks".task_state,
        'handler:' || name,
        json_strip_nulls(json_build_object(
            'queue', queue, 'priority', priority, 'max_attempts', max_attempts,
            'delay', CASE WHEN delay IS NOT NULL OR run_at IS NOT NULL THEN 0 END
        ))::text
    ) RETURNING id INTO task_id;
    IF notify THEN
        PERFORM "pgtasks".wake_workers('');
    END IF;
    RETURN task_id;
END
$_$;
CREATE FUNCTION pgtasks.take_key(wanted text, candidate bigint, ttl double precision, throttle double precision) RETURNS bigint
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    AS $$
DECLARE
    holder record;
BEGIN
    -- A throttled key is rewritten when its task ends, which must not abort the caller.
    IF throttle IS NOT NULL THEN
        SELECT * INTO holder FROM "pgtasks".unique_keys
        WHERE key = wanted AND throttled_until > statement_timestamp();
        IF FOUND THEN
            RETURN holder.task_id;
        END IF;
    END IF;
    LOOP
        INSERT INTO "pgtasks".unique_keys VALUES (
            wanted, candidate,
            statement_timestamp()
                + CASE WHEN ttl IS NOT NULL THEN greatest(ttl, throttle) END * interval '1 s',
            statement_timestamp() + throttle * interval '1 s'
        ) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN candidate;
        END IF;
        SELECT * INTO holder FROM "pgtasks".unique_keys WHERE key = wanted;
        CONTINUE WHEN NOT FOUND;
        IF holder.expires_at IS NULL OR holder.expires_at > statement_timestamp() THEN
            RETURN holder.task_id;
        END IF;
        BEGIN
            DELETE FROM "pgtasks".unique_keys WHERE key = wanted AND task_id = holder.task_id;
        EXCEPTION WHEN serialization_failure THEN
            NULL;  -- A worker removed it first, which must not abort the caller.
        END;
    END LOOP;
END
$$;
CREATE FUNCTION pgtasks.wake_workers(queue text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF pg_try_advisory_xact_lock(
        hashtext('pgtasks') # (hashtext(queue) & 31),
        mod((date_part('epoch', now()) * 100)::bigint, 1000000000)::integer
    ) THEN
        RETURN pg_notify('pgtasks', queue) IS NOT NULL;
    END IF;
    RETURN false;
END
$$;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE pgtasks.activity (
    id bigint NOT NULL,
    recorded_at timestamp with time zone DEFAULT statement_timestamp() NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    processed integer NOT NULL,
    failed integer NOT NULL,
    samples text
)
WITH (autovacuum_vacuum_scale_factor='0');
ALTER TABLE pgtasks.activity ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME pgtasks.activity_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE pgtasks.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE pgtasks.gates (
    key text NOT NULL COLLATE pg_catalog."C",
    ledger text
)
WITH (fillfactor='50', autovacuum_vacuum_scale_factor='0');
CREATE TABLE pgtasks.history (
    period text NOT NULL COLLATE pg_catalog."C",
    queue text NOT NULL COLLATE pg_catalog."C",
    starts_at timestamp with time zone NOT NULL,
    processed bigint NOT NULL,
    failed bigint NOT NULL,
    histograms text NOT NULL
);
CREATE TABLE pgtasks.knocks (
    id bigint NOT NULL,
    due_at timestamp with time zone DEFAULT statement_timestamp() NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    task_id bigint,
    options text
)
WITH (autovacuum_vacuum_scale_factor='0');
ALTER TABLE pgtasks.knocks ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME pgtasks.knocks_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE pgtasks.links (
    parent_id bigint NOT NULL,
    child_id bigint NOT NULL,
    "position" integer NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL,
    ending text,
    result json,
    failure text
);
CREATE TABLE pgtasks.paused_queues (
    queue text NOT NULL COLLATE pg_catalog."C",
    paused_at timestamp with time zone DEFAULT statement_timestamp() NOT NULL
);
CREATE TABLE pgtasks.receipts (
    task_id bigint NOT NULL,
    result json,
    saved_state json
);
CREATE TABLE pgtasks.schedule_runs (
    schedule text NOT NULL COLLATE pg_catalog."C",
    number bigint NOT NULL,
    task_id bigint NOT NULL,
    scheduled_for timestamp with time zone NOT NULL,
    enqueued_at timestamp with time zone DEFAULT statement_timestamp() NOT NULL
);
CREATE TABLE pgtasks.schedules (
    name text NOT NULL COLLATE pg_catalog."C",
    timing text NOT NULL,
    gap double precision,
    call text NOT NULL,
    fingerprint text,
    superseded text[] DEFAULT ARRAY[]::text[] NOT NULL,
    orphaned boolean DEFAULT false NOT NULL,
    paused boolean DEFAULT false NOT NULL,
    next_run_at timestamp with time zone,
    last_run_at timestamp with time zone,
    retry_at timestamp with time zone,
    running_id bigint,
    runs bigint DEFAULT 0 NOT NULL,
    saved_state json,
    error text
);
CREATE TABLE pgtasks.steps (
    task_id bigint NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    kind text NOT NULL,
    name text NOT NULL,
    result json,
    created_at timestamp with time zone DEFAULT statement_timestamp() NOT NULL
);
CREATE TABLE pgtasks.successors (
    task_id bigint NOT NULL,
    successor_id bigint NOT NULL
);
CREATE TABLE pgtasks.tasks (
    id bigint NOT NULL,
    run_at timestamp with time zone NOT NULL,
    created_at timestamp with time zone NOT NULL,
    updated_at timestamp with time zone NOT NULL,
    state pgtasks.task_state NOT NULL,
    priority integer NOT NULL,
    attempt integer DEFAULT 0 NOT NULL,
    deliveries integer DEFAULT 0 NOT NULL,
    args_size integer NOT NULL,
    max_attempts integer,
    queue text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    args json NOT NULL,
    errors jsonb DEFAULT '[]'::jsonb NOT NULL,
    token bigint,
    worker_id bigint,
    started_at timestamp with time zone,
    finished_at timestamp with time zone,
    result json,
    options text,
    metadata json,
    saved_state json,
    progress json,
    reason text,
    defers integer,
    suspect boolean,
    cancelling boolean,
    deadline timestamp with time zone,
    keep_until timestamp with time zone,
    unique_key text COLLATE pg_catalog."C",
    gates text[] COLLATE pg_catalog."C",
    waits_for text COLLATE pg_catalog."C",
    parent_id bigint,
    family_id bigint,
    awaiting integer,
    schedule text COLLATE pg_catalog."C",
    scheduled_for timestamp with time zone,
    CONSTRAINT tasks_state CHECK ((((state = 'active'::pgtasks.task_state) = (token IS NOT NULL)) AND ((state >= 'completed'::pgtasks.task_state) = (finished_at IS NOT NULL))))
)
WITH (fillfactor='42', autovacuum_vacuum_scale_factor='0.02', autovacuum_vacuum_threshold='20000', autovacuum_vacuum_cost_delay='1', autovacuum_vacuum_cost_limit='2000');
ALTER TABLE pgtasks.tasks ALTER COLUMN id ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME pgtasks.tasks_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE pgtasks.unique_keys (
    key text NOT NULL COLLATE pg_catalog."C",
    task_id bigint NOT NULL,
    expires_at timestamp with time zone,
    throttled_until timestamp with time zone
);
CREATE UNLOGGED TABLE pgtasks.uptime (
    singleton boolean DEFAULT true NOT NULL,
    since timestamp with time zone DEFAULT statement_timestamp() NOT NULL
);
CREATE TABLE pgtasks.workers (
    id bigint NOT NULL,
    host text NOT NULL,
    pid integer NOT NULL,
    queues text[],
    concurrency integer NOT NULL,
    status text NOT NULL,
    lease interval NOT NULL,
    started_at timestamp with time zone DEFAULT statement_timestamp() NOT NULL,
    heartbeat_at timestamp with time zone DEFAULT statement_timestamp() NOT NULL,
    names text[],
    schedules jsonb NOT NULL,
    schedules_digest text NOT NULL
);
CREATE TABLE public.dump_info (
    dumped_at timestamp with time zone
);
CREATE TABLE public.labels (
    label text NOT NULL,
    task_id bigint NOT NULL
);
INSERT INTO pgtasks.activity OVERRIDING SYSTEM VALUE VALUES
	(10, '2027-01-08 12:14:10.406964+00', 'lost', 1, 0, '[[0.019855, 0.001128]]');
INSERT INTO pgtasks.alembic_version VALUES
	('0001');
INSERT INTO pgtasks.gates VALUES
	('lane:account', '{"holders":{"13":1799410446.452016}}'),
	('limit:api', '{"limit":{"key":"api","concurrency":null,"rate":2,"per":3600.0},"limit_from":18,"spent":[[1799414064.0,2]],"alarm":1799414046.452016,"only_line":"default,record"}'),
	('limit:bank', '{"holders":{"36":1799410450.191415,"37":1799410450.191415},"limit":{"key":"bank","concurrency":2,"rate":null,"per":1.0},"limit_from":39,"only_line":"lost,record"}');
INSERT INTO pgtasks.history VALUES
	('minute', 'mail', '2027-01-08 12:14:00+00', 1, 0, '[{"-10":1.0},{"-110":1.0}]'),
	('day', 'mail', '2027-01-08 00:00:00+00', 1, 0, '[{"-10":1.0},{"-110":1.0}]'),
	('minute', 'default', '2027-01-08 12:14:00+00', 18, 7, '[{"-3":0.3333333333333333,"-13":0.6666666666666666,"-25":0.5,"-34":0.5,"-28":2.0,"-7":1.7272727272727273,"-8":5.090909090909092,"-18":1.4545454545454546,"-6":0.7272727272727273,"-43":3.0,"-29":1.0,"-33":1.0},{"-101":0.3333333333333333,"-78":0.3333333333333333,"-83":0.3333333333333333,"-79":0.5,"-113":2.2272727272727275,"-114":1.0,"-120":1.0,"-90":1.0,"-77":0.7272727272727273,"-104":0.7272727272727273,"-22":0.7272727272727273,"-108":0.7272727272727273,"-117":0.7272727272727273,"-95":0.7272727272727273,"-100":0.7272727272727273,"-98":0.7272727272727273,"-97":0.7272727272727273,"-20":0.7272727272727273,"-125":1.0,"-99":1.0,"-92":1.0,"-102":1.0}]'),
	('day', 'default', '2027-01-08 00:00:00+00', 18, 7, '[{"-3":0.3333333333333333,"-13":0.6666666666666666,"-25":0.5,"-34":0.5,"-28":2.0,"-7":1.7272727272727273,"-8":5.090909090909092,"-18":1.4545454545454546,"-6":0.7272727272727273,"-43":3.0,"-29":1.0,"-33":1.0},{"-101":0.3333333333333333,"-78":0.3333333333333333,"-83":0.3333333333333333,"-79":0.5,"-113":2.2272727272727275,"-114":1.0,"-120":1.0,"-90":1.0,"-77":0.7272727272727273,"-104":0.7272727272727273,"-22":0.7272727272727273,"-108":0.7272727272727273,"-117":0.7272727272727273,"-95":0.7272727272727273,"-100":0.7272727272727273,"-98":0.7272727272727273,"-97":0.7272727272727273,"-20":0.7272727272727273,"-125":1.0,"-99":1.0,"-92":1.0,"-102":1.0}]'),
	('minute', '', '2027-01-08 12:14:00+00', 19, 7, '[{"-3":0.3333333333333333,"-13":0.6666666666666666,"-25":0.5,"-34":0.5,"-28":2.0,"-10":1.0,"-7":1.7272727272727273,"-8":5.090909090909092,"-18":1.4545454545454546,"-6":0.7272727272727273,"-43":3.0,"-29":1.0,"-33":1.0},{"-101":0.3333333333333333,"-78":0.3333333333333333,"-83":0.3333333333333333,"-79":0.5,"-113":2.2272727272727275,"-114":1.0,"-120":1.0,"-110":1.0,"-90":1.0,"-77":0.7272727272727273,"-104":0.7272727272727273,"-22":0.7272727272727273,"-108":0.7272727272727273,"-117":0.7272727272727273,"-95":0.7272727272727273,"-100":0.7272727272727273,"-98":0.7272727272727273,"-97":0.7272727272727273,"-20":0.7272727272727273,"-125":1.0,"-99":1.0,"-92":1.0,"-102":1.0}]'),
	('day', '', '2027-01-08 00:00:00+00', 19, 7, '[{"-3":0.3333333333333333,"-13":0.6666666666666666,"-25":0.5,"-34":0.5,"-28":2.0,"-10":1.0,"-7":1.7272727272727273,"-8":5.090909090909092,"-18":1.4545454545454546,"-6":0.7272727272727273,"-43":3.0,"-29":1.0,"-33":1.0},{"-101":0.3333333333333333,"-78":0.3333333333333333,"-83":0.3333333333333333,"-79":0.5,"-113":2.2272727272727275,"-114":1.0,"-120":1.0,"-110":1.0,"-90":1.0,"-77":0.7272727272727273,"-104":0.7272727272727273,"-22":0.7272727272727273,"-108":0.7272727272727273,"-117":0.7272727272727273,"-95":0.7272727272727273,"-100":0.7272727272727273,"-98":0.7272727272727273,"-97":0.7272727272727273,"-20":0.7272727272727273,"-125":1.0,"-99":1.0,"-92":1.0,"-102":1.0}]');
INSERT INTO pgtasks.knocks OVERRIDING SYSTEM VALUE VALUES
	(9, '2027-01-08 13:14:06.452016+00', 'limit:api', NULL, NULL);
INSERT INTO pgtasks.links VALUES
	(19, 25, 0, 'echo', 'echo_order', 'completed', '{"id":"00000000-0000-0000-0000-000000000007","total":"19.90","currency":"eur","placed_at":"2030-01-01T09:00:00+01:00[Europe/Berlin]","signature":"AP8=","tags":["☃","gift"],"size":[2,0.5]}', NULL),
	(20, 26, 0, 'echo', 'echo_order', 'completed', '{"id":"00000000-0000-0000-0000-000000000007","total":"19.90","currency":"eur","placed_at":"2030-01-01T09:00:00+01:00[Europe/Berlin]","signature":"AP8=","tags":["☃","gift"],"size":[2,0.5]}', NULL),
	(20, 31, 2, 'pack', 'record', NULL, NULL, NULL),
	(20, 29, 0, 'pack', 'record', 'completed', '"gathering: first parcel"', NULL),
	(20, 30, 1, 'pack', 'reject', 'archived', NULL, '["skip_retry", {"time": "2027-01-08T12:14:07.331555+00:00", "class": "SkipRetry", "reason": "skip_retry", "attempt": 1, "message": "card declined", "traceback": "Traceback (most recent call last):\n  File \"shop.py\", line 89, in reject\n    raise SkipRetry(\"card declined\")\nSkipRetry: card declined"}]');
INSERT INTO pgtasks.paused_queues VALUES
	('paused', '2027-01-08 12:14:10.552223+00');
INSERT INTO pgtasks.receipts VALUES
	(35, '"5.00"', NULL);
INSERT INTO pgtasks.schedule_runs VALUES
	('stored every', 1, 21, '2027-01-08 12:14:05.522167+00', '2027-01-08 12:14:06.174012+00'),
	('stored after', 1, 22, '2027-01-08 12:14:05.562875+00', '2027-01-08 12:14:06.174012+00'),
	('declared every', 1, 23, '2027-01-08 12:14:06.054769+00', '2027-01-08 12:14:06.174012+00'),
	('declared after', 1, 24, '2027-01-08 12:14:06.054769+00', '2027-01-08 12:14:06.174012+00'),
	('declared cron', 1, 28, '2027-01-08 12:14:06.75416+00', '2027-01-08 12:14:06.779324+00');
INSERT INTO pgtasks.schedules VALUES
	('stored cron', '{"cron": "30 8 * * *", "missed": "latest", "overlap": false, "timezone": "Asia/Tokyo"}', NULL, '{"name":"echo_order","queue":"default","priority":0,"max_attempts":20,"args":"{\"order\":{\"id\":\"00000000-0000-0000-0000-000000000007\",\"total\":\"19.90\",\"currency\":\"eur\",\"placed_at\":\"2030-01-01T09:00:00+01:00[Europe/Berlin]\",\"signature\":\"AP8=\",\"tags\":[\"☃\",\"gift\"],\"size\":[2,0.5]}}"}', NULL, '{}', false, true, '2027-01-08 23:30:00+00', NULL, NULL, NULL, 0, NULL, NULL),
	('stored after', '{"after": 3600.0, "missed": "latest", "overlap": false, "timezone": "UTC"}', 3600, '{"name":"poll","queue":"warehouse","priority":0,"max_attempts":20,"args":"{}"}', NULL, '{}', false, false, NULL, '2027-01-08 12:14:05.562875+00', NULL, 22, 1, NULL, NULL),
	('declared every', '{"every": 3600.0, "missed": "all", "overlap": true, "timezone": "UTC"}', NULL, '{"name":"poll","queue":"default","priority":0,"max_attempts":20,"args":"{}"}', '45762a5d0bbf473d', '{}', false, false, '2027-01-08 13:14:06.054769+00', '2027-01-08 12:14:06.054769+00', NULL, NULL, 1, '{"cursor":1}', NULL),
	('stored every', '{"every": 3600.0, "missed": "latest", "overlap": false, "timezone": "UTC"}', NULL, '{"name":"poll","queue":"default","priority":0,"max_attempts":20,"args":"{}"}', NULL, '{}', false, false, '2027-01-08 13:14:05.522167+00', '2027-01-08 12:14:05.522167+00', NULL, NULL, 1, '{"cursor":1}', NULL),
	('declared paused', '{"cron": "0 9 * * *", "missed": "skip", "overlap": false, "timezone": "UTC"}', NULL, '{"name":"remind","queue":"mail","priority":3,"max_attempts":20,"unique_key":"6:remind:all","args":"{\"user\":\"all\",\"text\":\"daily\"}"}', 'f0918f269d14a306', '{}', false, true, '2027-01-09 09:00:00+00', NULL, NULL, NULL, 0, NULL, NULL),
	('declared after', '{"after": 3600.0, "missed": "latest", "overlap": false, "timezone": "UTC"}', 3600, '{"name":"poll","queue":"default","priority":2,"max_attempts":20,"options":"{\"timeout\":60.0}","args":"{}"}', '2045aa61e1ea9e0d', '{}', false, false, '2027-01-08 13:14:07.106653+00', '2027-01-08 12:14:06.054769+00', NULL, NULL, 1, '{"cursor":1}', NULL),
	('declared cron', '{"cron": "* * * * *", "missed": "latest", "overlap": false, "start_at": "2020-01-01T00:00:00+00:00", "timezone": "Europe/Berlin"}', NULL, '{"name":"poll","queue":"default","priority":0,"max_attempts":20,"options":"{\"limit\":{\"key\":\"reports\",\"concurrency\":null,\"rate\":100,\"per\":1.0}}","metadata":"{\"by\":\"cron\"}","waits_for":"lane:reports","gates":["lane:reports","limit:reports"],"args":"{}"}', 'e8e3d4d963e6b1ea', '{}', false, false, '2027-01-08 12:15:00+00', '2027-01-08 12:14:06.75416+00', NULL, NULL, 1, '{"cursor":1}', NULL);
INSERT INTO pgtasks.steps VALUES
	(19, 'load', 'step', 'load_order', '{"id":"00000000-0000-0000-0000-000000000007","total":"19.90","currency":"eur","placed_at":"2030-01-01T09:00:00+01:00[Europe/Berlin]","signature":"AP8=","tags":["☃","gift"],"size":[2,0.5]}', '2027-01-08 12:14:06.219996+00'),
	(20, 'load', 'step', 'load_order', '{"id":"00000000-0000-0000-0000-000000000007","total":"19.90","currency":"eur","placed_at":"2030-01-01T09:00:00+01:00[Europe/Berlin]","signature":"AP8=","tags":["☃","gift"],"size":[2,0.5]}', '2027-01-08 12:14:06.461262+00'),
	(19, 'echo', 'child', 'echo_order', '[2056025097, 2056025097]', '2027-01-08 12:14:06.504646+00'),
	(20, 'echo', 'child', 'echo_order', '[2056025097, 2056025097]', '2027-01-08 12:14:06.533428+00'),
	(19, 'cool off', 'sleep', '', NULL, '2027-01-08 12:14:07.067033+00'),
	(20, 'cool off', 'sleep', '', NULL, '2027-01-08 12:14:07.067855+00'),
	(20, 'pack', 'gather', '3 calls', '[3774480482, 218174793]', '2027-01-08 12:14:07.212154+00');
INSERT INTO pgtasks.successors VALUES
	(11, 12);
INSERT INTO pgtasks.tasks VALUES
	(4, '2027-01-08 13:14:05.620068+00', '2027-01-08 12:14:05.620068+00', '2027-01-08 12:14:05.636104+00', 'cancelled', 0, 0, 0, 21, 20, 'default', 'record', '{"label":"cancelled"}', '[]', NULL, NULL, NULL, '2027-01-08 12:14:05.636104+00', NULL, NULL, NULL, NULL, NULL, 'cancelled', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(12, '2027-01-08 13:14:05.670031+00', '2027-01-08 12:14:05.670031+00', '2027-01-08 12:14:05.670031+00', 'scheduled', 3, 0, 0, 35, 20, 'mail', 'remind', '{"user":"replaced","text":"second"}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{debounce:6:remind:replaced}', 'debounce:6:remind:replaced', NULL, NULL, NULL, NULL, NULL),
	(14, '2027-01-08 12:14:05.678909+00', '2027-01-08 12:14:05.678909+00', '2027-01-08 12:14:05.678909+00', 'blocked', 0, 0, 0, 18, 20, 'default', 'record', '{"label":"lane 2"}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{lane:account}', 'lane:account', NULL, NULL, NULL, NULL, NULL),
	(10, '2027-01-08 12:14:05.662078+00', '2027-01-08 12:14:05.662078+00', '2027-01-08 12:14:06.448168+00', 'completed', 3, 1, 1, 35, 20, 'mail', 'remind', '{"user":"throttled","text":"first"}', '[]', NULL, 68587262482128, '2027-01-08 12:14:06.067983+00', '2027-01-08 12:14:06.448168+00', '"first"', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '6:remind:throttled', NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(1, '2027-01-08 12:14:05.598732+00', '2027-01-08 12:14:05.598732+00', '2027-01-08 12:14:06.48782+00', 'completed', 0, 1, 1, 199, 20, 'default', 'echo_order', '{"order":{"id":"00000000-0000-0000-0000-000000000007","total":"19.90","currency":"eur","placed_at":"2030-01-01T09:00:00+01:00[Europe/Berlin]","signature":"AP8=","tags":["☃","gift"],"size":[2,0.5]}}', '[]', NULL, 68587262482128, '2027-01-08 12:14:06.129328+00', '2027-01-08 12:14:06.48782+00', '{"id":"00000000-0000-0000-0000-000000000007","total":"19.90","currency":"eur","placed_at":"2030-01-01T09:00:00+01:00[Europe/Berlin]","signature":"AP8=","tags":["☃","gift"],"size":[2,0.5]}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(2, '2027-01-08 12:14:05.610697+00', '2027-01-08 12:14:05.610697+00', '2027-01-08 12:14:06.560221+00', 'completed', 0, 1, 1, 20, 20, 'default', 'record', '{"label":"retained"}', '[]', NULL, 68587262482128, '2027-01-08 12:14:06.129328+00', '2027-01-08 12:14:06.560221+00', '"retained"', '{"retention":34560000.0}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '2028-02-12 12:14:06.560221+00', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(9, '2027-01-08 13:14:06.560221+00', '2027-01-08 12:14:05.659539+00', '2027-01-08 12:14:06.560221+00', 'scheduled', 0, 0, 1, 2, 20, 'default', 'defer', '{}', '[]', NULL, 68587262482128, '2027-01-08 12:14:06.129328+00', NULL, NULL, '{"defer_backoff":{"kind":"constant","base":3600.0,"cap":null,"jitter":0},"max_defers":2}', NULL, NULL, NULL, NULL, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(3, '2027-01-08 12:14:05.611958+00', '2027-01-08 12:14:05.611958+00', '2027-01-08 12:14:06.560221+00', 'archived', 0, 1, 1, 2, 20, 'default', 'reject', '{}', '[{"time": "2027-01-08T12:14:06.560221+00:00", "class": "SkipRetry", "reason": "skip_retry", "attempt": 1, "message": "card declined", "traceback": "Traceback (most recent call last):\n  File \"shop.py\", line 89, in reject\n    raise SkipRetry(\"card declined\")\nSkipRetry: card declined"}]', NULL, 68587262482128, '2027-01-08 12:14:06.129328+00', '2027-01-08 12:14:06.560221+00', NULL, '{"dead_letter":["report_failure","letter","alerts"]}', NULL, NULL, NULL, 'skip_retry', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(5, '2027-01-08 13:14:06.560221+00', '2027-01-08 12:14:05.646528+00', '2027-01-08 12:14:06.560221+00', 'retry', 0, 1, 1, 37, 20, 'default', 'fail', '{"label":"resumed","failure_count":1}', '[{"time": "2027-01-08T12:14:06.560221+00:00", "class": "ConnectionError", "reason": "error", "attempt": 1, "message": "resumed: attempt 1", "traceback": "Traceback (most recent call last):\n  File \"shop.py\", line 82, in fail\n    raise ConnectionError(f\"{label}: attempt {ctx.attempt}\")\nConnectionError: resumed: attempt 1"}]', NULL, 68587262482128, '2027-01-08 12:14:06.129328+00', NULL, NULL, '{"backoff":{"kind":"constant","base":3600.0,"cap":null,"jitter":0}}', '{"tenant":"acme"}', '{"attempts":1}', '{"percent":40}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(6, '2027-01-08 13:14:06.560221+00', '2027-01-08 12:14:05.647364+00', '2027-01-08 12:14:06.560221+00', 'retry', 0, 1, 1, 38, 3, 'default', 'fail', '{"label":"constant","failure_count":9}', '[{"time": "2027-01-08T12:14:06.560221+00:00", "class": "ConnectionError", "reason": "error", "attempt": 1, "message": "constant: attempt 1", "traceback": "Traceback (most recent call last):\n  File \"shop.py\", line 82, in fail\n    raise ConnectionError(f\"{label}: attempt {ctx.attempt}\")\nConnectionError: constant: attempt 1"}]', NULL, 68587262482128, '2027-01-08 12:14:06.129328+00', NULL, NULL, '{"backoff":{"kind":"constant","base":3600.0,"cap":null,"jitter":0},"dead_letter":["report_failure","letter","alerts"]}', NULL, '{"attempts":1}', '{"percent":40}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(7, '2027-01-08 13:14:06.560221+00', '2027-01-08 12:14:05.649241+00', '2027-01-08 12:14:06.560221+00', 'retry', 0, 1, 1, 36, 3, 'default', 'fail', '{"label":"linear","failure_count":9}', '[{"time": "2027-01-08T12:14:06.560221+00:00", "class": "ConnectionError", "reason": "error", "attempt": 1, "message": "linear: attempt 1", "traceback": "Traceback (most recent call last):\n  File \"shop.py\", line 82, in fail\n    raise ConnectionError(f\"{label}: attempt {ctx.attempt}\")\nConnectionError: linear: attempt 1"}]', NULL, 68587262482128, '2027-01-08 12:14:06.129328+00', NULL, NULL, '{"backoff":{"kind":"linear","base":3600.0,"cap":null,"jitter":0},"dead_letter":["report_failure","letter","alerts"]}', NULL, '{"attempts":1}', '{"percent":40}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(8, '2027-01-08 13:14:06.560221+00', '2027-01-08 12:14:05.65594+00', '2027-01-08 12:14:06.560221+00', 'retry', 0, 1, 1, 41, 3, 'default', 'fail', '{"label":"exponential","failure_count":9}', '[{"time": "2027-01-08T12:14:06.560221+00:00", "class": "ConnectionError", "reason": "error", "attempt": 1, "message": "exponential: attempt 1", "traceback": "Traceback (most recent call last):\n  File \"shop.py\", line 82, in fail\n    raise ConnectionError(f\"{label}: attempt {ctx.attempt}\")\nConnectionError: exponential: attempt 1"}]', NULL, 68587262482128, '2027-01-08 12:14:06.129328+00', NULL, NULL, '{"backoff":{"kind":"exponential","base":3600.0,"cap":5400.0,"jitter":0},"dead_letter":["report_failure","letter","alerts"]}', NULL, '{"attempts":1}', '{"percent":40}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(13, '2027-01-08 13:14:06.615773+00', '2027-01-08 12:14:05.675138+00', '2027-01-08 12:14:06.615773+00', 'retry', 0, 1, 1, 36, 20, 'default', 'fail', '{"label":"lane 1","failure_count":1}', '[{"time": "2027-01-08T12:14:06.615773+00:00", "class": "ConnectionError", "reason": "error", "attempt": 1, "message": "lane 1: attempt 1", "traceback": "Traceback (most recent call last):\n  File \"shop.py\", line 82, in fail\n    raise ConnectionError(f\"{label}: attempt {ctx.attempt}\")\nConnectionError: lane 1: attempt 1"}]', NULL, 68587262482128, '2027-01-08 12:14:06.533963+00', NULL, NULL, '{"backoff":{"kind":"constant","base":3600.0,"cap":null,"jitter":0}}', NULL, '{"attempts":1}', '{"percent":40}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{lane:account}', NULL, NULL, NULL, NULL, NULL, NULL),
	(15, '2027-01-08 12:14:05.679765+00', '2027-01-08 12:14:05.679765+00', '2027-01-08 12:14:05.679765+00', 'blocked', 9, 0, 0, 18, 20, 'default', 'record', '{"label":"lane 3"}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{lane:account}', 'lane:account', NULL, NULL, NULL, NULL, NULL),
	(18, '2027-01-08 12:14:05.687304+00', '2027-01-08 12:14:05.687304+00', '2027-01-08 12:14:05.687304+00', 'blocked', 0, 0, 0, 18, 20, 'default', 'record', '{"label":"rate 3"}', '[]', NULL, NULL, NULL, NULL, NULL, '{"limit":{"key":"api","concurrency":null,"rate":2,"per":3600.0}}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{limit:api}', 'limit:api', NULL, NULL, NULL, NULL, NULL),
	(22, '2027-01-08 12:14:06.16318+00', '2027-01-08 12:14:06.16318+00', '2027-01-08 12:14:06.16318+00', 'pending', 0, 0, 0, 2, 20, 'warehouse', 'poll', '{}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'stored after', '2027-01-08 12:14:05.562875+00'),
	(21, '2027-01-08 12:14:06.16318+00', '2027-01-08 12:14:06.16318+00', '2027-01-08 12:14:06.560221+00', 'completed', 0, 1, 1, 2, 20, 'default', 'poll', '{}', '[]', NULL, 68587262482128, '2027-01-08 12:14:06.354789+00', '2027-01-08 12:14:06.560221+00', '1', NULL, NULL, '{"cursor":1}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'stored every', '2027-01-08 12:14:05.522167+00'),
	(23, '2027-01-08 12:14:06.16318+00', '2027-01-08 12:14:06.16318+00', '2027-01-08 12:14:06.560221+00', 'completed', 0, 1, 1, 2, 20, 'default', 'poll', '{}', '[]', NULL, 68587262482128, '2027-01-08 12:14:06.354789+00', '2027-01-08 12:14:06.560221+00', '1', NULL, NULL, '{"cursor":1}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'declared every', '2027-01-08 12:14:06.054769+00'),
	(16, '2027-01-08 12:14:06.510711+00', '2027-01-08 12:14:05.68251+00', '2027-01-08 12:14:06.600628+00', 'completed', 0, 1, 1, 18, 20, 'default', 'record', '{"label":"rate 1"}', '[]', NULL, 68587262482128, '2027-01-08 12:14:06.533963+00', '2027-01-08 12:14:06.600628+00', '"rate 1"', '{"limit":{"key":"api","concurrency":null,"rate":2,"per":3600.0}}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{limit:api}', NULL, NULL, NULL, NULL, NULL, NULL),
	(17, '2027-01-08 12:14:06.510711+00', '2027-01-08 12:14:05.686274+00', '2027-01-08 12:14:06.600628+00', 'completed', 0, 1, 1, 18, 20, 'default', 'record', '{"label":"rate 2"}', '[]', NULL, 68587262482128, '2027-01-08 12:14:06.533963+00', '2027-01-08 12:14:06.600628+00', '"rate 2"', '{"limit":{"key":"api","concurrency":null,"rate":2,"per":3600.0}}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{limit:api}', NULL, NULL, NULL, NULL, NULL, NULL),
	(25, '2027-01-08 12:14:06.512346+00', '2027-01-08 12:14:06.512346+00', '2027-01-08 12:14:06.630437+00', 'completed', 0, 1, 1, 199, 20, 'default', 'echo_order', '{"order":{"id":"00000000-0000-0000-0000-000000000007","total":"19.90","currency":"eur","placed_at":"2030-01-01T09:00:00+01:00[Europe/Berlin]","signature":"AP8=","tags":["☃","gift"],"size":[2,0.5]}}', '[]', NULL, 68587262482128, '2027-01-08 12:14:06.592542+00', '2027-01-08 12:14:06.630437+00', '{"id":"00000000-0000-0000-0000-000000000007","total":"19.90","currency":"eur","placed_at":"2030-01-01T09:00:00+01:00[Europe/Berlin]","signature":"AP8=","tags":["☃","gift"],"size":[2,0.5]}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 19, 19, NULL, NULL, NULL),
	(24, '2027-01-08 12:14:06.16318+00', '2027-01-08 12:14:06.16318+00', '2027-01-08 12:14:07.073245+00', 'completed', 2, 1, 1, 2, 20, 'default', 'poll', '{}', '[]', NULL, 117340196574533, '2027-01-08 12:14:06.953633+00', '2027-01-08 12:14:07.073245+00', '1', '{"timeout":60.0}', NULL, '{"cursor":1}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'declared after', '2027-01-08 12:14:06.054769+00'),
	(19, '2027-01-08 13:14:07.073245+00', '2027-01-08 12:14:05.689919+00', '2027-01-08 12:14:07.073245+00', 'scheduled', 0, 0, 2, 41, 20, 'default', 'fulfil', '{"label":"sleeping","sleep_seconds":3600}', '[]', NULL, 117340196574533, '2027-01-08 12:14:06.953633+00', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 19, NULL, NULL, NULL),
	(20, '2027-01-08 12:14:07.073245+00', '2027-01-08 12:14:05.690491+00', '2027-01-08 12:14:07.247227+00', 'blocked', 0, 0, 3, 39, 20, 'default', 'fulfil', '{"label":"gathering","sleep_seconds":0}', '[]', NULL, 117340196574533, '2027-01-08 12:14:07.190569+00', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 20, 1, NULL, NULL),
	(27, '2027-01-08 12:14:06.580986+00', '2027-01-08 12:14:06.580986+00', '2027-01-08 12:14:06.62258+00', 'pending', 0, 0, 0, 454, 20, 'alerts', 'report_failure', '{"letter":{"id" : 3, "name" : "reject", "queue" : "default", "args" : {}, "reason" : "skip_retry", "errors" : [{"time": "2027-01-08T12:14:06.560221+00:00", "class": "SkipRetry", "reason": "skip_retry", "attempt": 1, "message": "card declined", "traceback": "Traceback (most recent call last):\n  File \"shop.py\", line 89, in reject\n    raise SkipRetry(\"card declined\")\nSkipRetry: card declined"}]}}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(26, '2027-01-08 12:14:06.535883+00', '2027-01-08 12:14:06.535883+00', '2027-01-08 12:14:06.630437+00', 'completed', 0, 1, 1, 199, 20, 'default', 'echo_order', '{"order":{"id":"00000000-0000-0000-0000-000000000007","total":"19.90","currency":"eur","placed_at":"2030-01-01T09:00:00+01:00[Europe/Berlin]","signature":"AP8=","tags":["☃","gift"],"size":[2,0.5]}}', '[]', NULL, 68587262482128, '2027-01-08 12:14:06.592542+00', '2027-01-08 12:14:06.630437+00', '{"id":"00000000-0000-0000-0000-000000000007","total":"19.90","currency":"eur","placed_at":"2030-01-01T09:00:00+01:00[Europe/Berlin]","signature":"AP8=","tags":["☃","gift"],"size":[2,0.5]}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 20, 20, NULL, NULL, NULL),
	(31, '2027-01-08 12:14:07.217513+00', '2027-01-08 12:14:07.217513+00', '2027-01-08 12:14:07.217513+00', 'pending', 0, 0, 0, 34, 20, 'warehouse', 'record', '{"label":"gathering: last parcel"}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 20, 20, NULL, NULL, NULL),
	(28, '2027-01-08 12:14:07.141026+00', '2027-01-08 12:14:06.763866+00', '2027-01-08 12:14:07.247227+00', 'completed', 0, 1, 1, 2, 20, 'default', 'poll', '{}', '[]', NULL, 117340196574533, '2027-01-08 12:14:07.190569+00', '2027-01-08 12:14:07.247227+00', '1', '{"limit":{"key":"reports","concurrency":null,"rate":100,"per":1.0}}', '{"by":"cron"}', '{"cursor":1}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{lane:reports,limit:reports}', NULL, NULL, NULL, NULL, 'declared cron', '2027-01-08 12:14:06.75416+00'),
	(29, '2027-01-08 12:14:07.217513+00', '2027-01-08 12:14:07.217513+00', '2027-01-08 12:14:07.331555+00', 'completed', 0, 1, 1, 35, 20, 'default', 'record', '{"label":"gathering: first parcel"}', '[]', NULL, 117340196574533, '2027-01-08 12:14:07.303738+00', '2027-01-08 12:14:07.331555+00', '"gathering: first parcel"', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 20, 20, NULL, NULL, NULL),
	(30, '2027-01-08 12:14:07.217513+00', '2027-01-08 12:14:07.217513+00', '2027-01-08 12:14:07.331555+00', 'archived', 0, 1, 1, 2, 20, 'default', 'reject', '{}', '[{"time": "2027-01-08T12:14:07.331555+00:00", "class": "SkipRetry", "reason": "skip_retry", "attempt": 1, "message": "card declined", "traceback": "Traceback (most recent call last):\n  File \"shop.py\", line 89, in reject\n    raise SkipRetry(\"card declined\")\nSkipRetry: card declined"}]', NULL, 117340196574533, '2027-01-08 12:14:07.303738+00', '2027-01-08 12:14:07.331555+00', NULL, NULL, NULL, NULL, NULL, 'skip_retry', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 20, 20, NULL, NULL, NULL),
	(38, '2027-01-08 12:14:07.579417+00', '2027-01-08 12:14:07.579417+00', '2027-01-08 12:14:07.579417+00', 'blocked', 0, 0, 0, 18, 20, 'lost', 'record', '{"label":"bank 3"}', '[]', NULL, NULL, NULL, NULL, NULL, '{"limit":{"key":"bank","concurrency":2,"rate":null,"per":1.0},"backoff":{"kind":"constant","base":0.0,"cap":null,"jitter":0}}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{limit:bank}', 'limit:bank', NULL, NULL, NULL, NULL, NULL),
	(39, '2027-01-08 12:14:07.580144+00', '2027-01-08 12:14:07.580144+00', '2027-01-08 12:14:07.580144+00', 'blocked', 0, 0, 0, 18, 20, 'lost', 'record', '{"label":"bank 4"}', '[]', NULL, NULL, NULL, NULL, NULL, '{"limit":{"key":"bank","concurrency":2,"rate":null,"per":1.0},"backoff":{"kind":"constant","base":0.0,"cap":null,"jitter":0}}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{limit:bank}', 'limit:bank', NULL, NULL, NULL, NULL, NULL),
	(32, '2027-01-08 12:14:07.566127+00', '2027-01-08 12:14:07.566127+00', '2027-01-08 12:14:10.271474+00', 'active', 0, 1, 1, 16, 20, 'lost', 'record', '{"label":"lost"}', '[]', 6857821728262590281, 264677394211192, '2027-01-08 12:14:10.271474+00', NULL, NULL, '{"backoff":{"kind":"constant","base":0.0,"cap":null,"jitter":0}}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(33, '2027-01-08 12:14:07.571398+00', '2027-01-08 12:14:07.571398+00', '2027-01-08 12:14:10.271474+00', 'active', 0, 1, 1, 21, 1, 'lost', 'record', '{"label":"lost once"}', '[]', 6857821728262590281, 264677394211192, '2027-01-08 12:14:10.271474+00', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(35, '2027-01-08 12:14:07.572869+00', '2027-01-08 12:14:07.572869+00', '2027-01-08 12:14:10.271474+00', 'active', 0, 1, 1, 2, 20, 'lost', 'complete_in_transaction', '{}', '[]', 6857821728262590281, 264677394211192, '2027-01-08 12:14:10.271474+00', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(36, '2027-01-08 12:14:10.199736+00', '2027-01-08 12:14:07.577293+00', '2027-01-08 12:14:10.271474+00', 'active', 0, 1, 1, 18, 20, 'lost', 'record', '{"label":"bank 1"}', '[]', 6857821728262590281, 264677394211192, '2027-01-08 12:14:10.271474+00', NULL, NULL, '{"limit":{"key":"bank","concurrency":2,"rate":null,"per":1.0},"backoff":{"kind":"constant","base":0.0,"cap":null,"jitter":0}}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{limit:bank}', NULL, NULL, NULL, NULL, NULL, NULL),
	(37, '2027-01-08 12:14:10.199736+00', '2027-01-08 12:14:07.578614+00', '2027-01-08 12:14:10.271474+00', 'active', 0, 1, 1, 18, 20, 'lost', 'record', '{"label":"bank 2"}', '[]', 6857821728262590281, 264677394211192, '2027-01-08 12:14:10.271474+00', NULL, NULL, '{"limit":{"key":"bank","concurrency":2,"rate":null,"per":1.0},"backoff":{"kind":"constant","base":0.0,"cap":null,"jitter":0}}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{limit:bank}', NULL, NULL, NULL, NULL, NULL, NULL),
	(34, '2027-01-08 12:14:07.572003+00', '2027-01-08 12:14:07.572003+00', '2027-01-08 12:14:10.271474+00', 'active', 0, 1, 1, 22, 20, 'lost', 'record', '{"label":"cancelling"}', '[]', 6857821728262590281, 264677394211192, '2027-01-08 12:14:10.271474+00', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, true, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(40, '2027-01-08 12:14:10.374161+00', '2027-01-08 12:14:10.374161+00', '2027-01-08 12:14:10.406964+00', 'completed', 0, 1, 1, 199, 20, 'lost', 'echo_order', '{"order":{"id":"00000000-0000-0000-0000-000000000007","total":"19.90","currency":"eur","placed_at":"2030-01-01T09:00:00+01:00[Europe/Berlin]","signature":"AP8=","tags":["☃","gift"],"size":[2,0.5]}}', '[]', NULL, 264677394211192, '2027-01-08 12:14:10.388654+00', '2027-01-08 12:14:10.406964+00', '{"id":"00000000-0000-0000-0000-000000000007","total":"19.90","currency":"eur","placed_at":"2030-01-01T09:00:00+01:00[Europe/Berlin]","signature":"AP8=","tags":["gift","☃"],"size":[2,0.5]}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(41, '2027-01-08 12:14:10.54215+00', '2027-01-08 12:14:10.54215+00', '2027-01-08 12:14:10.54215+00', 'pending', 0, 0, 0, 199, 20, 'default', 'echo_order', '{"order":{"id":"00000000-0000-0000-0000-000000000007","total":"19.90","currency":"eur","placed_at":"2030-01-01T09:00:00+01:00[Europe/Berlin]","signature":"AP8=","tags":["☃","gift"],"size":[2,0.5]}}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(42, '2027-01-08 13:14:10.543063+00', '2027-01-08 12:14:10.543063+00', '2027-01-08 12:14:10.543063+00', 'scheduled', 0, 0, 0, 19, 20, 'default', 'record', '{"label":"delayed"}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(43, '2027-01-08 12:14:10.543831+00', '2027-01-08 12:14:10.543831+00', '2027-01-08 12:14:10.543831+00', 'pending', 0, 0, 0, 24, 20, 'default', 'record', '{"label":"not retained"}', '[]', NULL, NULL, NULL, NULL, NULL, '{"retention":0.0}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(44, '2027-01-08 14:14:10.544352+00', '2027-01-08 12:14:10.544352+00', '2027-01-08 12:14:10.544352+00', 'scheduled', 0, 0, 0, 20, 20, 'default', 'record', '{"label":"expiring"}', '[]', NULL, NULL, NULL, NULL, NULL, '{"dead_letter":["report_failure","letter","alerts"]}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '2027-01-08 13:14:10.54413+00', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(45, '2027-01-08 12:14:10.55056+00', '2027-01-08 12:14:10.55056+00', '2027-01-08 12:14:10.55056+00', 'pending', 0, 0, 0, 2, 1, 'default', 'hang', '{}', '[]', NULL, NULL, NULL, NULL, NULL, '{"timeout":0.05}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(46, '2027-01-08 12:14:10.551533+00', '2027-01-08 12:14:10.551533+00', '2027-01-08 12:14:10.551533+00', 'pending', 0, 0, 0, 2, 1, 'default', 'hang', '{}', '[]', NULL, NULL, NULL, NULL, NULL, '{"stall_timeout":0.05}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(47, '2027-01-08 12:14:10.552901+00', '2027-01-08 12:14:10.552901+00', '2027-01-08 12:14:10.552901+00', 'pending', -1, 0, 0, 24, 20, 'paused', 'record', '{"label":"low priority"}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(48, '2027-01-08 12:14:10.553321+00', '2027-01-08 12:14:10.553321+00', '2027-01-08 12:14:10.553321+00', 'pending', 1, 0, 0, 25, 20, 'paused', 'record', '{"label":"high priority"}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(49, '2027-01-08 12:14:10.553913+00', '2027-01-08 12:14:10.553913+00', '2027-01-08 12:14:10.553913+00', 'pending', 3, 0, 0, 32, 20, 'mail', 'remind', '{"user":"unique","text":"first"}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '6:remind:unique', NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(50, '2027-01-08 12:14:10.559694+00', '2027-01-08 12:14:10.559694+00', '2027-01-08 12:14:10.559694+00', 'pending', 0, 0, 0, 199, 20, 'default', 'echo_order', '{"order":{"id":"00000000-0000-0000-0000-000000000007","total":"19.90","currency":"eur","placed_at":"2030-01-01T09:00:00+01:00[Europe/Berlin]","signature":"AP8=","tags":["☃","gift"],"size":[2,0.5]}}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '10:echo_order:{"order":{"currency":"eur","id":"00000000-0000-0000-0000-000000000007","placed_at":"2030-01-01T09:00:00+01:00","signature":"AP8=","size":[2,0.5],"tags":["gift","☃"],"total":"19.90"}}', NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(51, '2027-01-08 21:14:10.560984+00', '2027-01-08 12:14:10.560984+00', '2027-01-08 12:14:10.560984+00', 'scheduled', 3, 0, 0, 29, 20, 'mail', 'remind', '{"user":"ttl","text":"first"}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '6:remind:ttl', NULL, NULL, NULL, NULL, NULL, NULL, NULL),
	(52, '2027-01-08 13:14:10.56656+00', '2027-01-08 12:14:10.56656+00', '2027-01-08 12:14:10.56656+00', 'scheduled', 3, 0, 0, 35, 20, 'mail', 'remind', '{"user":"debounced","text":"first"}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{debounce:6:remind:debounced}', 'debounce:6:remind:debounced', NULL, NULL, NULL, NULL, NULL),
	(53, '2027-01-08 12:14:10.56801+00', '2027-01-08 12:14:10.56801+00', '2027-01-08 12:14:10.56801+00', 'pending', 0, 0, 0, 33, 20, 'default', 'remind', '{"user":"by name","text":"first"}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'handler:remind', NULL, NULL, NULL, NULL, NULL),
	(54, '2027-01-08 12:14:10.568788+00', '2027-01-08 12:14:10.568788+00', '2027-01-08 12:14:10.568788+00', 'pending', 0, 0, 0, 33, 20, 'default', 'remind', '{"user":"unique","text":"second"}', '[]', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'handler:remind', NULL, NULL, NULL, NULL, NULL),
	(55, '2027-01-08 12:14:10.569341+00', '2027-01-08 12:14:10.569341+00', '2027-01-08 12:14:10.569341+00', 'pending', 7, 0, 0, 32, 20, 'default', 'remind', '{"user": "sql", "text": "first"}', '[]', NULL, NULL, NULL, NULL, NULL, '{"priority":7}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'handler:remind', NULL, NULL, NULL, NULL, NULL);
INSERT INTO pgtasks.unique_keys VALUES
	('6:remind:throttled', 10, '2027-01-08 13:14:05.662078+00', '2027-01-08 13:14:05.662078+00'),
	('6:remind:unique', 49, NULL, NULL),
	('10:echo_order:{"order":{"currency":"eur","id":"00000000-0000-0000-0000-000000000007","placed_at":"2030-01-01T09:00:00+01:00","signature":"AP8=","size":[2,0.5],"tags":["gift","☃"],"total":"19.90"}}', 50, NULL, NULL),
	('6:remind:ttl', 51, '2027-01-08 13:14:10.560984+00', NULL);
INSERT INTO pgtasks.uptime VALUES
	(true, '2027-01-08 12:14:05.906686+00');
INSERT INTO pgtasks.workers VALUES
	(264677394211192, 'worker.example', 19073, '{lost}', 10, 'running', '00:00:02', '2027-01-08 12:14:10.108795+00', '2027-01-08 12:14:10.409111+00', '{complete_in_transaction,defer,echo_order,fail,fulfil,hang,poll,record,reject,remind,report_failure}', '{"declared cron": "e8e3d4d963e6b1ea", "declared after": "2045aa61e1ea9e0d", "declared every": "45762a5d0bbf473d", "declared paused": "f0918f269d14a306"}', '035f00fe6b77a6f0');
INSERT INTO public.dump_info VALUES
	('2027-01-08 12:14:10.616199+00');
INSERT INTO public.labels VALUES
	('typed result', 1),
	('retained', 2),
	('archived', 3),
	('cancelled', 4),
	('resumed', 5),
	('constant', 6),
	('linear', 7),
	('exponential', 8),
	('deferred', 9),
	('throttled', 10),
	('replaced', 11),
	('replacement', 12),
	('lane 1', 13),
	('lane 2', 14),
	('lane 3', 15),
	('rate 1', 16),
	('rate 2', 17),
	('rate 3', 18),
	('sleeping', 19),
	('gathering', 20),
	('lost', 32),
	('lost once', 33),
	('cancelling', 34),
	('completing', 35),
	('bank 1', 36),
	('bank 2', 37),
	('bank 3', 38),
	('bank 4', 39),
	('typed arguments', 41),
	('delayed', 42),
	('not retained', 43),
	('expiring', 44),
	('timeout', 45),
	('stalled', 46),
	('low priority', 47),
	('high priority', 48),
	('unique', 49),
	('unique arguments', 50),
	('unique ttl', 51),
	('debounced', 52),
	('by name', 53),
	('duplicate by name', 54),
	('from sql', 55);
SELECT pg_catalog.setval('pgtasks.activity_id_seq', 10, true);
SELECT pg_catalog.setval('pgtasks.knocks_id_seq', 21, true);
SELECT pg_catalog.setval('pgtasks.tasks_id_seq', 55, true);
ALTER TABLE ONLY pgtasks.activity
    ADD CONSTRAINT activity_pkey PRIMARY KEY (id);
ALTER TABLE ONLY pgtasks.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY pgtasks.gates
    ADD CONSTRAINT gates_pkey PRIMARY KEY (key);
ALTER TABLE ONLY pgtasks.history
    ADD CONSTRAINT history_pkey PRIMARY KEY (period, starts_at, queue);
ALTER TABLE ONLY pgtasks.knocks
    ADD CONSTRAINT knocks_pkey PRIMARY KEY (due_at, id);
ALTER TABLE ONLY pgtasks.links
    ADD CONSTRAINT links_pkey PRIMARY KEY (parent_id, key, "position");
ALTER TABLE ONLY pgtasks.paused_queues
    ADD CONSTRAINT paused_queues_pkey PRIMARY KEY (queue);
ALTER TABLE ONLY pgtasks.receipts
    ADD CONSTRAINT receipts_pkey PRIMARY KEY (task_id);
ALTER TABLE ONLY pgtasks.schedule_runs
    ADD CONSTRAINT schedule_runs_pkey PRIMARY KEY (schedule, number);
ALTER TABLE ONLY pgtasks.schedules
    ADD CONSTRAINT schedules_pkey PRIMARY KEY (name);
ALTER TABLE ONLY pgtasks.steps
    ADD CONSTRAINT steps_pkey PRIMARY KEY (task_id, key);
ALTER TABLE ONLY pgtasks.successors
    ADD CONSTRAINT successors_pkey PRIMARY KEY (task_id);
ALTER TABLE ONLY pgtasks.tasks
    ADD CONSTRAINT tasks_pkey PRIMARY KEY (id) WITH (fillfactor='45');
ALTER TABLE ONLY pgtasks.unique_keys
    ADD CONSTRAINT unique_keys_pkey PRIMARY KEY (key);
ALTER TABLE ONLY pgtasks.uptime
    ADD CONSTRAINT uptime_pkey PRIMARY KEY (singleton);
ALTER TABLE ONLY pgtasks.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.labels
    ADD CONSTRAINT labels_pkey PRIMARY KEY (label);
CREATE INDEX links_child ON pgtasks.links USING btree (child_id);
CREATE INDEX schedules_due ON pgtasks.schedules USING btree (next_run_at) WHERE ((NOT paused) AND (NOT orphaned) AND (running_id IS NULL));
CREATE INDEX successors_successor ON pgtasks.successors USING btree (successor_id);
CREATE INDEX tasks_browse ON pgtasks.tasks USING btree (state, queue, name, id) WITH (deduplicate_items=off) WHERE (keep_until IS NULL);
CREATE INDEX tasks_deadline ON pgtasks.tasks USING btree (deadline) WHERE ((deadline IS NOT NULL) AND (state < 'active'::pgtasks.task_state));
CREATE INDEX tasks_due ON pgtasks.tasks USING btree (run_at) WHERE (state <= 'retry'::pgtasks.task_state);
CREATE INDEX tasks_keep_until ON pgtasks.tasks USING btree (keep_until) WHERE ((keep_until IS NOT NULL) AND (state = 'completed'::pgtasks.task_state));
CREATE INDEX tasks_kept ON pgtasks.tasks USING btree (state, queue, name, id) WHERE (keep_until IS NOT NULL);
CREATE INDEX tasks_ready ON pgtasks.tasks USING btree (queue, ((- priority)), run_at, id) WITH (deduplicate_items=off) WHERE ((state = 'pending'::pgtasks.task_state) AND (waits_for IS NULL));
CREATE INDEX tasks_schedule ON pgtasks.tasks USING btree (state, schedule, queue, name, id) WHERE (schedule IS NOT NULL);
CREATE INDEX tasks_troubled ON pgtasks.tasks USING btree (state, name, COALESCE(((errors -> '-1'::integer) ->> 'class'::text), ''::text), COALESCE(reason, ''::text), id, queue, attempt) WHERE ((errors <> '[]'::jsonb) OR (reason IS NOT NULL) OR (attempt > 1));
CREATE INDEX tasks_unfinished_family ON pgtasks.tasks USING btree (family_id) WHERE ((family_id IS NOT NULL) AND (finished_at IS NULL));
CREATE INDEX tasks_waiting ON pgtasks.tasks USING btree (waits_for, state, (
CASE
    WHEN (waits_for ^@ 'limit:'::text) THEN ((queue || ','::text) || name)
    ELSE ''::text
END), (
CASE
    WHEN (waits_for ^@ 'limit:'::text) THEN (- priority)
    ELSE 0
END), id) WHERE (waits_for IS NOT NULL);
CREATE INDEX unique_keys_expiry ON pgtasks.unique_keys USING btree (expires_at) WHERE (expires_at IS NOT NULL);
