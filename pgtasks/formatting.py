"""Plain-text formatting that the command line and the dashboard share."""

import json
from datetime import UTC, datetime
from itertools import islice
from zoneinfo import ZoneInfo

import humanize

lazy from pgtasks.inspector import ActionPreview, ActionReport

_MAX_NAMES = 5


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, as in "1,200 tasks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    """Return `seconds` rounded for display, as in "25 ms", "3m 20s" or "1d 23h"."""
    if seconds < 60:
        return humanize.metric(seconds, "s", precision=2)
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (whole_seconds, "s")]
    first = 0 if days else 1 if hours else 2
    return " ".join(f"{count:,}{unit}" for count, unit in parts[first : first + 2] if count)


def format_timestamp(timestamp: datetime, suffix: str = " UTC") -> str:
    """Return `timestamp` in UTC, to the second, followed by `suffix`."""
    return f"{timestamp.astimezone(UTC):%Y-%m-%d %H:%M:%S}{suffix}"


def format_local_time(timestamp: datetime, timezone: str) -> str:
    """Return `timestamp` in `timezone` with its weekday, as in "Fri 2027-01-08 18:30:00 PST"."""
    return f"{timestamp.astimezone(ZoneInfo(timezone)):%a %Y-%m-%d %H:%M:%S %Z}"


def format_relative_time(timestamp: datetime) -> str:
    """Return `timestamp` relative to this host's clock, as in "3 minutes ago"."""
    elapsed = datetime.now(UTC) - timestamp
    # From an hour up, humanize rounds too much: 17 days become "a month".
    if abs(seconds := elapsed.total_seconds()) < 3600:
        return humanize.naturaltime(elapsed)
    return f"{format_duration(abs(seconds))} {'ago' if seconds > 0 else 'from now'}"


def format_json(value: object, indent: int | None = None) -> str:
    """Return `value` as JSON for display, without escaping non-ASCII characters."""
    return json.dumps(value, indent=indent, ensure_ascii=False, default=str)


def truncate_text(text: str, max_length: int = 60) -> str:
    """Return at most `max_length` characters of `text`, the last an ellipsis if any are omitted."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def describe_descendants(action: str, preview: ActionPreview) -> str:
    """Return a sentence that names the descendants in `preview`, or "" if there are none."""
    if not preview.descendants:
        return ""
    names = [f"{name} ({n:,})" for name, n in islice(preview.descendants.items(), _MAX_NAMES)]
    if (omitted_count := len(preview.descendants) - _MAX_NAMES) > 0:
        names.append(f"and {format_count(omitted_count, 'more name')}")
    verb, adjective = ("revives", "failed") if action == "run" else ("cancels", "unfinished")
    descendants = format_count(preview.descendant_count, f"{adjective} descendant")
    return f"This also {verb} {descendants}: {', '.join(names)}."


def describe_unchanged_tasks(action: str, report: ActionReport) -> list[str]:
    """Return a sentence for each reason for which `action` left tasks unchanged."""
    sentences = []
    if report.key_taken_count:
        tasks = format_count(report.key_taken_count, "task")
        sentences.append(
            f"Could not revive {tasks} whose unique key or schedule another task holds."
        )
    if report.compensated_count:
        tasks = format_count(report.compensated_count, "task")
        sentences.append(
            f"Could not revive {tasks} whose workflow was compensated: "
            "use `pgtasks task run ID --from-step KEY`."
        )
    if report.skipped_count:
        tasks = format_count(report.skipped_count, "task")
        sentences.append(f"Left {tasks} that {action} no longer applies to.")
    return sentences
