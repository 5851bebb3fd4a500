"""The stored form of a call to `ctx.add_compensation`."""

from typing import Any

from msgspec.structs import replace

from pgtasks.client.task import Call, Enqueuer
from pgtasks.db.statement import dump_json
from pgtasks.errors import WorkflowError
from pgtasks.model.attempt import StoredStep

# Each of these could drop a compensation, or let an older compensation run before it.
_CLEARED_OPTIONS: dict[str, Any] = dict.fromkeys(
    ("unique", "unique_ttl", "throttle", "debounce", "delay", "run_at")
)


def validate_compensation(key: str, call: Call[Any]) -> None:
    """Raise `WorkflowError` if `call` has a connection, or overrides a cleared option."""
    if call.connection is not None:
        raise WorkflowError(
            f"the compensation {key!r} carries a connection, but it is enqueued in the transaction "
            "that archives or cancels its task: remove the connection"
        )
    for option in _CLEARED_OPTIONS:
        if value := call.template.overrides.get(option):
            raise WorkflowError(
                f"the compensation {key!r} has {option}={value!r:.80}, but compensations run once "
                f"each, newest first: remove {option}"
            )


def build_compensation_step(call: Call[Any], app: Enqueuer) -> StoredStep:
    """Return the step whose result is the row to insert for `call`, with its arguments."""
    [(task, args)] = app.build_insert_params([call.using(**_CLEARED_OPTIONS)])
    return StoredStep("compensation", call.name, dump_json(replace(task, args=args)))
