"""OpenTelemetry tracing from an enqueue to its handler. Requires the `otel` extra."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any
from weakref import WeakSet

from pgtasks.app import App
from pgtasks.client.client import Outgoing
from pgtasks.client.context import Context
from pgtasks.errors import ConfigurationError
from pgtasks.exception_paths import get_exception_path
from pgtasks.model.control_flow import Defer, Restart, Suspend

try:
    from opentelemetry import context, propagate, trace
except ModuleNotFoundError as error:
    raise ConfigurationError("tracing needs OpenTelemetry: pip install 'pgtasks[otel]'") from error

_instrumented: WeakSet[App] = WeakSet()


def instrument(app: App, tracer_provider: trace.TracerProvider | None = None) -> None:
    """Trace the enqueues and deliveries of `app`. A second call for the same app does nothing.

    Each enqueue creates a producer span, `create QUEUE`, and stores its context in the task's
    metadata. Each delivery runs in a consumer span, `process QUEUE`, that is a child of that span.
    An exception sets the span's status and `error.type`; a deferral or a suspension does not. Call
    this in both producers and workers. A trace context that is already in the metadata, such as a
    `traceparent`, is kept and becomes the parent instead.

    `tracer_provider` defaults to the global provider.
    """
    if app in _instrumented:
        return
    _instrumented.add(app)
    tracer = trace.get_tracer("pgtasks", version("pgtasks"), tracer_provider)

    @app.before_enqueue
    def trace_enqueue(outgoing: Outgoing) -> None:
        attributes = _build_attributes("create", outgoing.name, outgoing.queue)
        with tracer.start_as_current_span(
            f"create {outgoing.queue}", kind=trace.SpanKind.PRODUCER, attributes=attributes
        ):
            carrier: dict[str, str] = {}
            propagate.inject(carrier)
        # The keys of a trace context belong together, as `tracestate` does to `traceparent`.
        if trace.get_current_span(_extract_context(outgoing.metadata)).get_span_context().is_valid:
            carrier = {key: value for key, value in carrier.items() if key == "baggage"}
        outgoing.metadata.update(carrier | outgoing.metadata)

    @app.middleware
    def trace_delivery(ctx: Context) -> Iterator[None]:
        parent_context = _extract_context(ctx.metadata)
        item_contexts = (_extract_context(item.metadata) for item in ctx.items)
        producer_spans = (trace.get_current_span(c).get_span_context() for c in item_contexts)
        links = [trace.Link(span) for span in producer_spans if span.is_valid]
        attributes = _build_attributes("process", ctx.name, ctx.queue)
        attributes |= {"messaging.message.id": str(ctx.id), "pgtasks.task.attempt": ctx.attempt}
        span = tracer.start_span(
            f"process {ctx.queue}", parent_context, trace.SpanKind.CONSUMER, attributes, links
        )
        token = context.attach(trace.set_span_in_context(span, parent_context))
        try:
            yield
        except BaseException as error:
            _record_exception(span, error)
            raise
        finally:
            context.detach(token)
            span.end()


def _extract_context(metadata: dict[str, Any]) -> context.Context:
    carrier = {key: value for key, value in metadata.items() if isinstance(value, str)}
    # An empty base context keeps an untraced task out of the trace that started the worker.
    return propagate.extract(carrier, context.Context())


def _build_attributes(operation: str, name: str, queue: str) -> dict[str, str | int]:
    return {
        "messaging.system": "pgtasks",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": queue,
        "pgtasks.task.name": name,
    }


def _record_exception(span: trace.Span, error: BaseException) -> None:
    outcomes = ((Suspend, "suspended"), (Defer, "deferred"), (Restart, "restarted"))
    for control_flow_class, outcome in outcomes:
        if _contains_only(control_flow_class, error):
            span.set_attribute("pgtasks.task.outcome", outcome)
            return
    span.set_attribute("error.type", get_exception_path(type(error)).removeprefix("builtins."))
    span.set_status(trace.StatusCode.ERROR, type(error).__name__)
    span.record_exception(error)


def _contains_only(exception_class: type[BaseException], error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(_contains_only(exception_class, member) for member in error.exceptions)
    return isinstance(error, exception_class)
