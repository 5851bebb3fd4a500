"""The lane in which the compensations of one task run."""

from collections.abc import Sequence

from msgspec.structs import replace

from pgtasks.model.keys import KeyKind
from pgtasks.model.new_task import NewTask

_LANE_PREFIX = KeyKind.LANE.build_key("compensation:")


def add_compensation_lane(task: NewTask, compensated_id: int) -> NewTask:
    """Return `task` with the lane of the task `compensated_id` as its first admission key."""
    return _prepend_lane(task, f"{_LANE_PREFIX}{compensated_id}")


def retain_compensation_lane(task: NewTask, stored_keys: Sequence[str] | None) -> NewTask:
    """Return the resolved `task`, with the compensation lane in `stored_keys` if there is one."""
    if stored_keys and stored_keys[0].startswith(_LANE_PREFIX):
        return _prepend_lane(task, stored_keys[0])
    return task


def _prepend_lane(task: NewTask, lane_key: str) -> NewTask:
    other_keys = (key for key in task.admission_keys or () if key != lane_key)
    waits_for = task.waits_for if KeyKind.HANDLER.matches(task.waits_for) else lane_key
    return replace(task, admission_keys=(lane_key, *other_keys), waits_for=waits_for)
