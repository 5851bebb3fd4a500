"""An app that another process can import."""

from pgtasks import App, current

app = App()


@app.task
def answer() -> int:
    return 42


@app.task(isolated=True, max_attempts=1)
def parent() -> list[int]:
    ctx = current()
    first_delivery = ctx.step("delivery", lambda: ctx.deliveries)
    return [first_delivery, ctx.child("answer", answer.bind()), ctx.deliveries]
