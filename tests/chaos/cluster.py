"""A primary, its synchronous standby, and the machines that reach them through proxies."""

import time
from contextlib import contextmanager

from pgtasks.embedded import EmbeddedPostgres
from pgtasks.migrations import migrate
from tests.chaos import jobs
from tests.chaos.resources import ResourceMonitor
from tests.support.databases import query_column
from tests.support.proxy import Proxy, build_multi_host_url
from tests.support.replication import promote_standby, run_standby
from tests.support.waiting import wait_until
from tests.support.workers import WorkerGroup

LEASE_SECONDS = 2
MACHINE_COUNT = 3
CONCURRENCY = 6
STATEMENT_TIMEOUT_SECONDS = 2

# Workers have a role of their own, because a superuser has no connection limit.
_SETUP = f"""
    CREATE TABLE batches (batch integer PRIMARY KEY);
    CREATE TABLE effects (task_id bigint NOT NULL);
    CREATE TABLE item_effects (task_id bigint NOT NULL);
    CREATE ROLE worker LOGIN PASSWORD 'worker' IN ROLE pg_read_all_data, pg_write_all_data;
    ALTER ROLE worker SET statement_timeout = '{STATEMENT_TIMEOUT_SECONDS}s';
    CREATE FUNCTION refuse_transition() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_sleep(60) WHERE NEW.args ->> 'failure' = 'timeout';
        RAISE 'the trigger refuses task %', NEW.id;
    END $$;
    CREATE TRIGGER refuse_transition BEFORE UPDATE ON pgtasks.tasks FOR EACH ROW
    WHEN (NEW.name = '{jobs.refused_task.name}' AND NEW.state::text = NEW.args ->> 'state')
    EXECUTE FUNCTION refuse_transition()
"""

_SERVER_SETTINGS = {
    # Only the server's processes crash, so the operating system keeps what they wrote.
    "fsync": "off",
    "full_page_writes": "off",
    "shared_buffers": "256MB",
    "checkpoint_timeout": "30s",
    "checkpoint_completion_target": "0.1",
    "wal_keep_size": "2GB",
    "wal_retrieve_retry_interval": "100ms",
}


class Network:
    """One client's proxies to both servers."""

    def __init__(self, stack, servers):
        self.proxies = [stack.enter_context(Proxy(server.url)) for server in servers]
        self.url = (
            build_multi_host_url(*(proxy.url for proxy in self.proxies)) + " connect_timeout=2"
        )

    def close_connections(self):
        for proxy in self.proxies:
            proxy.close_connections()

    def drop_traffic(self):
        for proxy in self.proxies:
            proxy.drop_traffic()

    def restore(self):
        for proxy in self.proxies:
            proxy.restore()
            proxy.close_connections()


class Machine:
    def __init__(self, worker_group, network):
        self.network = network
        self._worker_group = worker_group
        self.boot()

    def boot(self):
        self.worker = self._worker_group.start(
            f"{self.network.url} user=worker password=worker",
            lease=LEASE_SECONDS,
            concurrency=CONCURRENCY,
        )

    def has_booted(self):
        """Return whether the worker has started. Restart it if it exited during an outage."""
        exited, log = not self.worker.running, self.worker.log
        if exited and log.startswith("Error: "):
            self.boot()
        return "serving" in log


class Cluster:
    def __init__(self, stack, directory, journal):
        """Closing `stack` stops every server, proxy and worker."""
        self.primary = stack.enter_context(EmbeddedPostgres(settings=_SERVER_SETTINGS))
        migrate(self.primary.url, "pgtasks")
        self.query(_SETUP)
        self._standby = stack.enter_context(run_standby(self.primary))
        self.query("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self.query("SELECT pg_reload_conf()")
        wait_until(lambda: self.query("SELECT sync_state FROM pg_stat_replication") == ["sync"])

        servers = [self.primary, self._standby]
        self.producers_network = Network(stack, servers)
        networks = [Network(stack, servers) for _ in range(MACHINE_COUNT)]
        worker_group = WorkerGroup(
            "tests.chaos.jobs:app", directory, CHAOS_JOURNAL=str(journal.path)
        )
        stack.enter_context(worker_group)
        self.machines = [Machine(worker_group, network) for network in networks]
        self.resources = stack.enter_context(ResourceMonitor(self.machines))
        # The start time and the suspended pids of each freeze.
        self.freezes = []
        listeners_query = "SELECT count(*) FROM pg_stat_activity WHERE query ^@ 'LISTEN'"
        wait_until(lambda: self.query(listeners_query) == [MACHINE_COUNT], timeout=90)

    def query(self, statement, parameters=None):
        return query_column(self.primary.url, statement, parameters)

    @contextmanager
    def open_app(self):
        """Yield `jobs.app`, connected directly to the current primary."""
        jobs.app.configure(self.primary.url)
        try:
            yield jobs.app
        finally:
            jobs.app.close()

    def finish_booting(self):
        """Restart the workers that failed to start. Return whether all have started."""
        booting = [machine for machine in self.machines if not machine.has_booted()]
        return not booting

    @contextmanager
    def freeze_machine(self, machine):
        pids = machine.worker.freeze()
        self.freezes.append((time.monotonic(), pids))
        yield
        machine.worker.resume()

    def fail_over(self):
        self.primary.crash()
        promote_standby(self._standby)
        self.primary = self._standby
