"""A multi-tenant webhook sender, with a local HTTP server in place of the customers' endpoints.

Set PGTASKS_DATABASE_URL, run `pgtasks migrate`, then `python examples/webhooks.py`.
It creates the table `webhook_deliveries`.
"""

import json
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg

from pgtasks import App, Defer, Exponential, Limit, TaskFailed, current

app = App()


@dataclass
class Endpoint:
    tenant: str
    host: str
    port: int
    path: str


@dataclass
class Delivery:
    tenant: str
    path: str
    event_id: int


class EndpointUnavailable(Exception):
    """The endpoint answered with a 5xx status, so a retry may succeed."""


class EventRejected(Exception):
    """The endpoint answered with a status that a retry would not change."""


@app.task(
    # Each endpoint receives its events in order, one at a time.
    lane="endpoint:{endpoint.tenant}:{endpoint.path}",
    # One tenant's backlog does not delay the other tenants.
    fair_key="{endpoint.tenant}",
    limit=[Limit("tenant:{endpoint.tenant}", concurrency=2), Limit("egress", rate=100)],
    # Any other exception archives the task at once, and its lane moves on.
    retry_on=(OSError, EndpointUnavailable),
    backoff=Exponential(0.1, cap=3600),
)
def send_webhook(endpoint: Endpoint, event_id: int) -> None:
    connection = HTTPConnection(endpoint.host, endpoint.port, timeout=10)
    try:
        # Delivery is at least once, so receivers deduplicate by `event_id`.
        connection.request("POST", endpoint.path, json.dumps({"event_id": event_id}))
        response = connection.getresponse()
    finally:
        connection.close()
    if response.status == HTTPStatus.TOO_MANY_REQUESTS:
        # Stops the requests to all of this tenant's endpoints, and spends no attempt.
        retry_after = response.getheader("Retry-After", "")
        delay = min(int(retry_after), 3600) if retry_after.isdecimal() else 30
        raise Defer(delay, pause_limit=f"tenant:{endpoint.tenant}")
    if response.status >= 500:
        raise EndpointUnavailable(f"HTTP {response.status}")
    if response.status >= 300:
        raise EventRejected(f"HTTP {response.status}")
    with psycopg.connect(app.conninfo) as db:
        # The record is enqueued if and only if this task completes.
        record_deliveries.using(db).enqueue(Delivery(endpoint.tenant, endpoint.path, event_id))
        current().complete(db)


@app.batch_task(max_size=100, max_wait=0.5)
def record_deliveries(items: list[Delivery]) -> None:
    with psycopg.connect(app.conninfo) as db:
        db.cursor().executemany(
            "INSERT INTO webhook_deliveries VALUES (%s, %s, %s)",
            [(item.tenant, item.path, item.event_id) for item in items],
        )
        current().complete(db)


# The rest is the demonstration: the receiving server, and a producer.

EVENT_COUNTS = {"/acme/orders": 8, "/acme/refunds": 8, "/bolt/orders": 3, "/cora/orders": 3}
# The status of the first request for an endpoint and an event.
ERROR_STATUSES = {("/acme/orders", 3): 429, ("/bolt/orders", 1): 503, ("/cora/orders", 2): 400}
accepted_events: dict[str, list[int]] = defaultdict(list)


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        event_id = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["event_id"]
        status = ERROR_STATUSES.pop((self.path, event_id), 200)
        if status == HTTPStatus.OK:
            accepted_events[self.path].append(event_id)
        self.send_response(status)
        self.send_header("Retry-After", "1")
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


def send_events(port: int) -> None:
    handles = app.enqueue_many(
        send_webhook.bind(Endpoint(path.split("/")[1], "127.0.0.1", port, path), event_id)
        for path, count in EVENT_COUNTS.items()
        for event_id in range(1, count + 1)
    )
    with app.worker():
        for handle in handles:
            try:
                handle.result(timeout=60)
            except TaskFailed as error:
                print(f"archived after attempt {len(error.errors)}: {error.errors[-1].message}")
        while app.inspector.count(state=["pending", "blocked", "active"]):
            time.sleep(0.1)
    infos = [handle.info() for handle in handles]
    print(f"deferred: {sum(info.defers for info in infos)}")
    print(f"retried: {sum(info.attempt - 1 for info in infos)}")


def main() -> None:
    with psycopg.connect(app.conninfo, autocommit=True) as db:
        db.execute(
            "CREATE TABLE IF NOT EXISTS webhook_deliveries (tenant text, path text, event_id int)"
        )
        with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            send_events(server.server_port)
            server.shutdown()
        counts = db.execute("SELECT path, count(*) FROM webhook_deliveries GROUP BY 1 ORDER BY 1")
        for path, count in counts:
            print(f"{path} accepted {accepted_events[path]}, and {count} are recorded")
    app.close()


if __name__ == "__main__":
    main()
