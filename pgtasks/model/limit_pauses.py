"""The outcome of `Defer(pause_limit=...)`."""

from pgtasks.errors import InvalidOption
from pgtasks.model.admission import get_limit_keys
from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.keys import KeyKind, encode_key, validate_key
from pgtasks.model.options import load_options
from pgtasks.model.outcomes import Deferred


def build_deferral(task: ClaimedTask, delay: float | None, pause_limit: str | None) -> Deferred:
    """Return the outcome that defers `task`, and pauses its limit `pause_limit` for as long.

    `pause_limit` is a rendered key or its declared template. Raises `InvalidOption` if it names
    none of the task's limits.
    """
    if pause_limit is None:
        return Deferred(delay)
    options, keys = load_options(task.options), get_limit_keys(task.admission_keys)
    key = KeyKind.LIMIT.build_key(encode_key(validate_key(pause_limit, "pause_limit")))
    if key not in keys:
        keys_by_template = dict(zip((limit.key for limit in options.limits), keys, strict=False))
        if pause_limit not in keys_by_template:
            names = ", ".join(repr(key.removeprefix(KeyKind.LIMIT)) for key in keys)
            fix = f"pass one of {names}" if keys else "it has none, so add limit=Limit(...)"
            raise InvalidOption(
                f"pause_limit={pause_limit!r:.200} is not a limit of task {task.id}: {fix}"
            )
        key = keys_by_template[pause_limit]
    if delay is None:
        delay = options.defer_backoff.delay((task.defers or 0) + 1)
    return Deferred(delay, key)
