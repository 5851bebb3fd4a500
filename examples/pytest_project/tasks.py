from datetime import timedelta

from pgtasks import App, current

app = App()
outbox: list[str] = []


@app.task
def add(a: int, b: int) -> int:
    return a + b


@app.task(queue="mail", max_attempts=3)
def welcome(address: str) -> None:
    ctx = current()
    if "@" not in address:
        raise ValueError(f"cannot write to {address}")
    ctx.step("hello", outbox.append, f"Hello, {address}")
    ctx.sleep("follow-up delay", timedelta(days=3))
    outbox.append(f"How is it going, {address}?")
