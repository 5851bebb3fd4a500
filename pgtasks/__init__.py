"""A task queue that lives in PostgreSQL."""

# Lazy, so that the command line starts without the database driver.
lazy from pgtasks.app import App
lazy from pgtasks.client.batch_task import BatchTask
lazy from pgtasks.client.client import Outgoing
lazy from pgtasks.client.context import Context, ItemInfo, current
lazy from pgtasks.client.router import Router
lazy from pgtasks.client.task import Call, Handle, Task
lazy from pgtasks.codec.injection import Depends
lazy from pgtasks.errors import (
    ActionRefused,
    ChildFailed,
    ConfigurationError,
    DatabaseUnavailable,
    InvalidOption,
    InvalidValue,
    KeyTaken,
    NoTransaction,
    OutsideTask,
    OwnershipLost,
    PgtasksError,
    QueueNotEmpty,
    QueueNotFound,
    ScheduleNotFound,
    SchemaError,
    SignalLimitExceeded,
    TaskBusy,
    TaskCompensated,
    TaskError,
    TaskFailed,
    TaskNotFound,
    UnsupportedConnection,
    WaitTimeout,
    WorkerLost,
    WorkerNotFound,
    WorkflowError,
)
lazy from pgtasks.model.backoff import DEFAULT_BACKOFF, Backoff, Constant, Exponential, Linear
lazy from pgtasks.model.control_flow import Defer, Restart, Retry, SkipRetry, Suspend
lazy from pgtasks.model.events import Event
lazy from pgtasks.model.options import Limit, Retention
lazy from pgtasks.model.signals import Signal
lazy from pgtasks.model.streams import StreamItem
lazy from pgtasks.model.task import DeadLetter, State, TaskInfo

__all__ = [
    "DEFAULT_BACKOFF",
    "ActionRefused",
    "App",
    "Backoff",
    "BatchTask",
    "Call",
    "ChildFailed",
    "ConfigurationError",
    "Constant",
    "Context",
    "DatabaseUnavailable",
    "DeadLetter",
    "Defer",
    "Depends",
    "Event",
    "Exponential",
    "Handle",
    "InvalidOption",
    "InvalidValue",
    "ItemInfo",
    "KeyTaken",
    "Limit",
    "Linear",
    "NoTransaction",
    "Outgoing",
    "OutsideTask",
    "OwnershipLost",
    "PgtasksError",
    "QueueNotEmpty",
    "QueueNotFound",
    "Restart",
    "Retention",
    "Retry",
    "Router",
    "ScheduleNotFound",
    "SchemaError",
    "Signal",
    "SignalLimitExceeded",
    "SkipRetry",
    "State",
    "StreamItem",
    "Suspend",
    "Task",
    "TaskBusy",
    "TaskCompensated",
    "TaskError",
    "TaskFailed",
    "TaskInfo",
    "TaskNotFound",
    "UnsupportedConnection",
    "WaitTimeout",
    "WorkerLost",
    "WorkerNotFound",
    "WorkflowError",
    "current",
]
