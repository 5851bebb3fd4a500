from pgtasks import Signal, current
from pgtasks.testing import drain

scores = Signal("cli scores", list[int])


def test_a_signal_is_checked_sent_once_and_received(app, run_cli, read_json):
    @app.task
    def receive() -> list[int]:
        return current().wait_for_signal("wait", scores)

    handle = receive.enqueue()
    drain(app)
    assert "signal:cli scores" in run_cli("task", "show", handle.id).output
    command = ("task", "signal", f"#{handle.id}", "cli scores")
    assert "needs quotes" in run_cli(*command, "yes", code=2).output
    assert "signal 'cli scores'" in run_cli(*command, '["a"]', code=1).output
    assert "Sent" in run_cli(*command, "[1, 2]", "--idempotency-key", "a").output
    assert read_json(*command, "[3]", "--idempotency-key", "a") == {"sent": False}
    assert read_json("task", "signal", handle.id, "undeclared") == {"sent": True}
    drain(app)
    assert handle.result(0) == [1, 2]
    assert "is completed" in run_cli(*command, "[]", code=1).output
