"""Log output for the processes that pgtasks starts. A host application keeps its own."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from typing import Literal

import msgspec

LogFormat = Literal["text", "json"]

_TEXT_FORMAT = "%(asctime)s %(levelname)-7s [%(process)d] %(message)s"

logger = logging.getLogger("pgtasks")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if event := getattr(record, "task_event", None):
            entry["event"] = msgspec.to_builtins(event)
        elif record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _FallbackHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes to standard error the records that reach no handler of the app."""

    def __init__(self, format: LogFormat) -> None:
        super().__init__()
        self.setFormatter(_JsonFormatter() if format == "json" else logging.Formatter(_TEXT_FORMAT))
        self.addFilter(_is_unhandled)


def configure_logging(level: str | None, format: LogFormat) -> None:
    """Log to standard error, except where importing the app has configured a handler.

    `level` is the value of `--log-level`. With `None`, the levels that the app has set are kept.
    """
    _set_levels(level)
    # Also used if a later `dictConfig` leaves the root logger without a handler.
    logging.lastResort = _FallbackHandler(format)
    if not logging.root.handlers:
        logging.root.addHandler(logging.lastResort)


def configure_child_logging(
    level: str | None, format: LogFormat
) -> Callable[[], AbstractContextManager[None]]:
    """Begin `configure_logging` in a process whose lifespans may configure logging too.

    Return a lifespan that completes it, and must be entered after those of the app.
    """
    was_configured = bool(logging.root.handlers)
    _set_levels(level)
    # Not yet on the root logger, where a handler would make a lifespan's `basicConfig` do nothing.
    logging.lastResort = fallback = _FallbackHandler(format)

    @contextmanager
    def complete_configuration() -> Iterator[None]:
        # `logging.info()` calls `basicConfig()`, which must not replace `format`.
        for handler in () if was_configured else filter(_has_basic_format, logging.root.handlers):
            handler.setFormatter(fallback.formatter)
        configure_logging(level, format)
        yield

    return complete_configuration


def _set_levels(level: str | None) -> None:
    # `dictConfig` and `fileConfig` disable every existing logger that they do not name.
    logger.disabled = False
    if not logging.root.handlers and (level or logging.root.level == logging.WARNING):
        logging.root.setLevel((level or "info").upper())
    if level:
        logger.setLevel(level.upper())


def _is_unhandled(record: logging.LogRecord) -> bool:
    ancestor: logging.Logger | None = logging.getLogger(record.name)
    while ancestor:
        if not all(
            isinstance(h, _FallbackHandler | logging.NullHandler) for h in ancestor.handlers
        ):
            return False
        ancestor = ancestor.parent if ancestor.propagate else None
    return True


def _has_basic_format(handler: logging.Handler) -> bool:
    """Return whether `handler` is the one that `basicConfig` creates by default."""
    record = logging.makeLogRecord({})
    expected_line = logging.Formatter(logging.BASIC_FORMAT).format(record)
    return type(handler) is logging.StreamHandler and handler.format(record) == expected_line
