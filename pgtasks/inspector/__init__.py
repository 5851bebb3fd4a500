"""The administration API for tasks, queues, workers and schedules."""

from pgtasks.dao.inspection.workers import RunningTask, WorkerInfo
from pgtasks.inspector.diagnostics import Thresholds
from pgtasks.inspector.filters import Filter
from pgtasks.inspector.inspector import Inspector
from pgtasks.inspector.limits import LimitInfo, LimitPage, LimitValues
from pgtasks.inspector.results import (
    ActionPreview,
    ActionReport,
    FailureGroup,
    Finding,
    HistoryPoint,
    ListedTask,
    Page,
    Percentiles,
    QueueInfo,
    TreeNode,
)
from pgtasks.model.schedule import ScheduleInfo, ScheduleRun

__all__ = [
    "ActionPreview",
    "ActionReport",
    "FailureGroup",
    "Filter",
    "Finding",
    "HistoryPoint",
    "Inspector",
    "LimitInfo",
    "LimitPage",
    "LimitValues",
    "ListedTask",
    "Page",
    "Percentiles",
    "QueueInfo",
    "RunningTask",
    "ScheduleInfo",
    "ScheduleRun",
    "Thresholds",
    "TreeNode",
    "WorkerInfo",
]
