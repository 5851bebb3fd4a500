import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import (
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    TraceState,
    use_span,
)

from pgtasks import Defer, SkipRetry, current
from pgtasks.migrations import migrate
from pgtasks.otel import instrument
from pgtasks.testing import drain
from tests.support.examples import ROOT, run_python


@pytest.fixture
def provider(app):
    provider = TracerProvider(shutdown_on_exit=False)
    instrument(app, provider)
    instrument(app, provider)
    return provider


@pytest.fixture
def get_spans(provider):
    exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return exporter.get_finished_spans


def test_the_handler_continues_the_trace_of_the_enqueue(app, provider, get_spans):
    tracer = provider.get_tracer("shop")

    @app.task(name="send", queue="mail")
    async def send():
        tracer.start_span("smtp").end()

    with tracer.start_as_current_span("request"):
        handle = send.enqueue()
    drain(app)

    create, request, smtp, process = get_spans()
    for child, parent in ((create, request), (process, create), (smtp, process)):
        assert child.parent.span_id == parent.context.span_id
    assert (create.name, create.kind) == ("create mail", SpanKind.PRODUCER)
    assert (process.name, process.kind) == ("process mail", SpanKind.CONSUMER)
    assert process.links[0].context.span_id == create.context.span_id
    assert dict(process.attributes) == {
        "messaging.system": "pgtasks",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "mail",
        "messaging.message.id": str(handle.id),
        "pgtasks.task.name": "send",
        "pgtasks.task.attempt": 1,
    }


def test_a_traceparent_in_the_metadata_is_kept(app, provider, get_spans):
    metadata = {"traceparent": f"00-{0xABC:032x}-{0xDEF:016x}-01"}
    vendor_state = TraceState([("vendor", "other")])
    other_span = NonRecordingSpan(SpanContext(1, 2, True, TraceFlags(1), vendor_state))
    with use_span(other_span):
        handle = app.task(name="t")(lambda: None).using(metadata=metadata).enqueue()
    drain(app)
    assert handle.info().metadata == metadata
    parent = get_spans()[-1].parent
    assert (parent.trace_id, parent.span_id) == (0xABC, 0xDEF)


def test_only_a_failure_is_an_error(app, get_spans):
    @app.task
    def sleep_defer_then_fail():
        ctx = current()
        ctx.sleep("delay", 1)
        if not ctx.defers:
            raise Defer
        if ctx.attempt == 1:
            raise KeyError("colour")

    sleep_defer_then_fail.enqueue()
    drain(app)
    _, *deliveries = get_spans()
    assert [span.status.status_code == StatusCode.ERROR for span in deliveries] == [0, 0, 1, 0]
    assert [len(span.events) for span in deliveries] == [0, 0, 1, 0]
    assert deliveries[2].attributes["error.type"] == "KeyError"


def test_the_error_type_of_a_pgtasks_exception_is_its_public_path(app, get_spans):
    @app.task
    def skip_retry():
        raise SkipRetry("invalid order")

    skip_retry.enqueue()
    drain(app, raise_errors=False)
    assert get_spans()[-1].attributes["error.type"] == "pgtasks.SkipRetry"


def test_a_task_without_a_usable_trace_starts_its_own(app, sql, provider, get_spans):
    app.task(name="t")(lambda: None)
    sql("""SELECT {schema}.enqueue('t', metadata => '{"traceparent": 7}')""")
    with provider.get_tracer("shop").start_as_current_span("worker"):
        drain(app)
    assert get_spans()[0].parent is None


def test_in_the_example_children_stay_in_the_trace(empty_database):
    migrate(empty_database)
    output = run_python(ROOT / "examples/otel_project", "main.py", DATABASE_URL=empty_database)
    lines = [line.split() for line in output.splitlines()]
    assert len({line[0] for line in lines}) == 1
    assert [line[3] for line in lines if line[1] == "process"] == [
        "main.fulfil",
        "main.charge",
        "main.fulfil",
    ]


def test_nothing_is_imported_when_unused():
    code = "import sys, pgtasks.app, pgtasks.worker.worker; print('opentelemetry' in sys.modules)"
    assert run_python(ROOT, "-c", code).strip() == "False"


def test_a_batch_links_to_the_enqueue_of_each_item(app, provider, get_spans):
    discard = app.batch_task(name="discard")(lambda items: None)
    for n in range(2):
        discard.enqueue(n)
    drain(app)

    *creates, process = get_spans()
    assert process.parent is None
    assert [link.context.span_id for link in process.links] == [s.context.span_id for s in creates]
    assert len(creates) == 2
