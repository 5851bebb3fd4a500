"""The templates' Jinja filters. Every function defined or imported here is registered as one."""

from datetime import datetime, timedelta
from typing import Any

import humanize
from markupsafe import Markup
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexers.data import JsonLexer

from pgtasks.formatting import (
    format_count,
    format_duration,
    format_json,
    format_local_time,  # noqa: F401
    format_relative_time,
    format_timestamp,
    truncate_text,
)

_MAX_PREVIEW_LENGTH = 201  # 200 characters and the ellipsis
_MAX_JSON_LENGTH = 20_000


def format_number(value: float) -> str:
    """Format `value` with thousands separators. A fraction below 10 gets two significant digits."""
    return f"{value:,.0f}" if value >= 10 or value == int(value) else f"{value:.2g}"


def format_compact(value: float) -> str:
    """Format `value` with a metric suffix from 10,000 up, as in "12.3k"."""
    return format_number(value) if value < 10_000 else humanize.metric(value).replace(" ", "")


def format_elapsed(value: float | timedelta) -> str:
    """Format a duration in seconds or a `timedelta`, with a resolution of 1 ms."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    return format_duration(seconds) if seconds >= 0.001 else "<1 ms"


def render_time(value: datetime) -> Markup:
    """Render a `<time>` element with the relative time, and the UTC timestamp as its title."""
    element = Markup('<time datetime="{}" title="{}">{}</time>')
    return element.format(value.isoformat(), format_timestamp(value), format_relative_time(value))


def render_sentence(text: str) -> Markup:
    """Render `text` as a sentence, with each span in backticks as `<code>`."""
    sentence = text[:1].upper() + text[1:] + ("" if text.endswith(".") else ".")
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part
        for index, part in enumerate(sentence.split("`"))
    )


def format_preview(value: Any) -> str:
    """Format `value` on one truncated line. A dict is formatted as keyword arguments."""
    if isinstance(value, dict):
        text = ", ".join(f"{key}={format_json(item)}" for key, item in value.items())
    else:
        text = format_json(value)
    return truncate_text(text, _MAX_PREVIEW_LENGTH)


def render_json(value: Any) -> Markup:
    """Render `value` as highlighted JSON, truncated to `_MAX_JSON_LENGTH` characters."""
    text = format_json(value, indent=2)
    highlighted = highlight(text[:_MAX_JSON_LENGTH], JsonLexer(), HtmlFormatter(nowrap=True))
    block = Markup('<pre class="json">{}</pre>').format(Markup(highlighted.rstrip()))
    if (omitted_count := len(text) - _MAX_JSON_LENGTH) > 0:
        omitted = format_count(omitted_count, "character")
        block += Markup("<small>{} more are not shown.</small>").format(omitted)
    return block


def get_progress_fraction(progress: Any) -> float | None:
    """Return `progress` as a fraction if it is from 0 to 1 or has `done` and `total`."""
    match progress:
        case {"done": int() | float() as done, "total": int() | float() as total}:
            return done / total if 0 <= done <= total and total else None
        case int() | float() if 0 <= progress <= 1:
            return float(progress)
    return None
