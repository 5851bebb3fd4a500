from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from pgtasks import App, current
from pgtasks.otel import instrument


def format_span(span: ReadableSpan) -> str:
    task = (span.attributes or {}).get("pgtasks.task.name", "")
    return f"{span.context.trace_id:032x} {span.name} {task}\n"


provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(formatter=format_span)))
trace.set_tracer_provider(provider)

app = App()
instrument(app)


@app.task(queue="billing")
def charge(order_id: int) -> str:
    return f"payment for order {order_id}"


@app.task
def fulfil(order_id: int) -> str:
    return current().child("charge", charge.bind(order_id))


if __name__ == "__main__":
    with trace.get_tracer("shop").start_as_current_span("POST /orders"):
        fulfil.enqueue(1)
    app.worker(burst=True).run()
