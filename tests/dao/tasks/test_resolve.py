"""Tasks enqueued by name or in SQL get the options that their handler declares."""

from datetime import UTC, datetime, timedelta

import psycopg
import pytest

import pgtasks
from pgtasks import Constant, DeadLetter
from pgtasks.db.urls import build_conninfo
from tests.support.running import run_burst_worker


@pytest.fixture
def enqueue(sql):
    return lambda arguments: sql(f"SELECT {{schema}}.enqueue({arguments})")[0][0]


def test_a_row_from_sql_runs_as_attempt_one_with_the_declared_options(app, enqueue):
    @app.task(
        name="ship",
        aliases=["post"],
        queue="mail",
        priority=3,
        max_attempts=2,
        backoff=Constant(70),
        metadata={"team": "shop"},
    )
    def ship(order: int):
        context = pgtasks.current()
        raise ValueError(order, context.attempt, context.metadata)

    default_options = ship.handle(enqueue("""'ship', '{"order": 111111111111111111}'"""))
    explicit_options = ship.handle(
        enqueue(
            "'post', jsonb_build_object('order', 2), queue => 'fast', priority => 0,"
            " max_attempts => 1, metadata => jsonb_build_object('user', 7)"
        )
    )
    run_burst_worker(app, "mail,fast")

    info = default_options.info()
    assert (info.queue, info.priority, info.max_attempts, info.state) == ("mail", 3, 2, "retry")
    assert info.run_at - info.updated_at == timedelta(seconds=70)
    assert info.errors[0].message == "(111111111111111111, 1, {'team': 'shop'})"
    info = explicit_options.info()
    assert (info.queue, info.priority, info.state) == ("fast", 0, "archived")
    assert info.errors[0].message == "(2, 1, {'team': 'shop', 'user': 7})"


def test_a_trigger_enqueues_in_the_transaction_that_fired_it(app, sql):
    shipped = []
    app.task(name="ship")(lambda id: shipped.append(id))
    sql("""
        CREATE TABLE {schema}.orders (id int);
        CREATE FUNCTION {schema}.ship() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM {schema}.enqueue('ship', to_json(NEW)); RETURN NEW; END $$;
        CREATE TRIGGER ship AFTER INSERT ON {schema}.orders
        FOR EACH ROW EXECUTE FUNCTION {schema}.ship()
    """)
    sql("BEGIN; INSERT INTO {schema}.orders VALUES (1); ROLLBACK")
    sql("INSERT INTO {schema}.orders VALUES (2)")
    run_burst_worker(app)

    assert shipped == [2]


def test_the_sql_function_names_the_invalid_parameter(enqueue):
    for arguments, message in [
        ("' '", "name must be"),
        ("'ship', '[1]'", "must be a JSON object"),
        ("'ship', queue => 'a,b'", "queue must be.*'a,b'"),
        ("'ship', max_attempts => 0", "max_attempts"),
        ("'ship', run_at => 'infinity'", "run_at must be"),
        ("'ship', run_at => now(), delay => '1 s'", "not both"),
    ]:
        with pytest.raises(psycopg.errors.InvalidParameterValue, match=message):
            enqueue(arguments)


def test_a_call_by_name_overrides_only_the_options_that_it_gives(app):
    @app.task(name="remind", queue="mail", max_attempts=3, delay=3600)
    def remind(at: datetime) -> int:
        return at.year

    call = app.call("remind", at=datetime(2030, 1, 1, tzinfo=UTC))
    declared, now = call.enqueue(), call.using(delay=0, max_attempts=None).enqueue()
    run_burst_worker(app)

    info = declared.info()
    assert (info.state, info.queue, info.max_attempts) == ("scheduled", "mail", 3)
    assert info.run_at - info.created_at == timedelta(hours=1)
    assert (now.result(0), now.info().queue, now.info().max_attempts) == (2030, "mail", None)


def test_a_delay_of_zero_in_sql_overrides_the_declared_one(app, sql):
    task = app.task(name="remind", delay=3600)(lambda: None)
    [(id,)] = sql("SELECT {schema}.enqueue('remind', delay => '0')")
    run_burst_worker(app)
    assert task.handle(id).info().state == "completed"


def test_a_declared_unique_key_drops_duplicates_and_their_handles_follow(app):
    runs = []

    @app.task(name="index", unique=True)
    def index(page: int, deep: bool = False) -> int:
        runs.append(page)
        return page

    calls = [app.call("index", page=1), app.call("index", deep=False, page=1)]
    handles = app.enqueue_many([*calls, app.call("index", page=2)])
    run_burst_worker(app)

    assert (sorted(runs), [handle.result(0) for handle in handles]) == ([1, 2], [1, 1, 2])


def test_arguments_that_do_not_decode_fail_one_attempt_so_a_newer_worker_can_run_them(app, sql):
    app.task(name="ship", backoff=Constant(3600))(lambda order: "old")
    handle = app.call("ship", order=1, express=True).enqueue()
    run_burst_worker(app)
    [error] = handle.info().errors
    assert (handle.info().state, error.reason) == ("retry", "bad_arguments")
    assert "express" in error.message

    newer = pgtasks.App(app.url, schema=app.schema)
    newer.task(name="ship")(lambda order, express: "new")
    sql("UPDATE {schema}.tasks SET run_at = now()")
    run_burst_worker(newer)
    newer.close()

    assert handle.result(0) == "new"


def test_arguments_that_fit_no_template_still_get_a_lane(app):
    app.task(name="charge", lane="{account[id]}")(lambda account: None)
    handle = app.call("charge", account={}).enqueue()
    run_burst_worker(app)

    assert handle.info().gates == ["lane:{account[id]}"]


def test_json_that_python_cannot_read_does_not_stop_its_batch(app, enqueue):
    @app.task(name="ship", unique=True, metadata={"team": "shop"}, max_attempts=1)
    def ship(weight): ...

    unreadable_metadata = enqueue("""'ship', '{"weight": 1}', metadata => '{"a": 1e999}'""")
    unreadable_arguments = enqueue("""'ship', '{"weight": 1e999}'""")
    readable = enqueue("""'ship', '{"weight": 2}'""")
    run_burst_worker(app)

    infos = [ship.handle(id).info() for id in (unreadable_metadata, unreadable_arguments, readable)]
    assert [info.reason for info in infos] == [None, "bad_arguments", None]
    assert all(info.finished for info in infos)
    assert infos[1].args == {"$unreadable": '{"weight": 1e999}'}


def test_calls_by_name_that_expired_unresolved_send_their_declared_dead_letter(app):
    reasons = []

    @app.task
    def record_dead_letter(letter: DeadLetter):
        reasons.append(letter.reason)

    app.task(name="ship", dead_letter=record_dead_letter)(lambda: None)
    # The resolution order differs from the expiration order.
    deadlines = [datetime(2000, 1, 1, tzinfo=UTC) - timedelta(days) for days in range(1010)]
    app.enqueue_many(app.call("ship").using(deadline=deadline) for deadline in deadlines)
    run_burst_worker(app)

    assert reasons == ["expired"] * len(deadlines)


def test_a_key_in_an_open_transaction_delays_only_its_own_duplicate(app, url):
    runs = []

    @app.task(name="index", unique=True, lane="{site}")
    def index(site: str, page: int):
        runs.append((site, page))

    with app.worker(), psycopg.connect(build_conninfo(url)) as connection:
        index.using(connection).enqueue("a", 1)
        pages = [("a", 1), ("a", 2), ("b", 1)]
        handles = app.enqueue_many(app.call("index", site=site, page=n) for site, n in pages)
        for handle in handles[1:]:
            handle.result(20)
        assert sorted(runs) == pages[1:]
        connection.rollback()
        handles[0].result(20)

    assert runs[2:] == [("a", 1)]
