"""`pgtasks limit`."""

import shlex
from collections.abc import Sequence

import click
from rich.console import RenderableType

from pgtasks.app import App
from pgtasks.cli.output import (
    json_option,
    print_message,
    print_result,
    render_number,
    render_table,
    render_text,
)
from pgtasks.cli.parameters import DURATION
from pgtasks.cli.target import pass_app
from pgtasks.formatting import format_duration
from pgtasks.inspector import LimitInfo

# Pasted keys often have a space at one end.
_key_argument = click.argument("key", callback=lambda _, __, key: key.strip())


@click.group("limit")
def limit_group() -> None:
    """List, override and pause limits."""


@limit_group.command("ls")
@click.argument("prefix", default="")
@pass_app
@click.option("--limit", "page_size", type=int, default=50, show_default=True, help="Rows to show.")
@click.option("--cursor", metavar="KEY", help="Continue at this key.")
@json_option
def list_limits(app: App, prefix: str, page_size: int, cursor: str | None, as_json: bool) -> None:
    """List the limits in use, or those whose keys start with PREFIX."""
    page = app.inspector.list_limits(prefix=prefix.strip(), limit=page_size, cursor=cursor)
    print_result(list(page), as_json, _render_limits)
    if page.next_cursor is not None:
        message = f"There are more: add --cursor {shlex.quote(page.next_cursor)}"
        print_message(message, "dim", stderr=True)


@limit_group.command("set")
@_key_argument
@pass_app
@click.option("--concurrency", type=int, help="The maximum cost that runs at once.")
@click.option("--rate", type=int, help="The maximum cost that starts in --per.")
@click.option("--per", type=DURATION, help="The window of the rate, such as 60 or 1m.")
def set_limit(
    app: App, key: str, concurrency: int | None, rate: int | None, per: float | None
) -> None:
    """Override a limit's values until `limit reset`. Omitted values stay as they are."""
    if concurrency is None and rate is None and per is None:
        raise click.UsageError("give --concurrency, --rate or --per")
    app.inspector.set_limit(key, concurrency=concurrency, rate=rate, per=per)
    print_message(f"Set limit {key!r}.{_describe_unused_key(app, key)}")


@limit_group.command("reset")
@_key_argument
@pass_app
def reset_limit(app: App, key: str) -> None:
    """Restore a limit's declared values."""
    had_override = app.inspector.reset_limit(key)
    print_message(f"Reset limit {key!r}." if had_override else f"Limit {key!r} has no override.")


@limit_group.command("pause")
@_key_argument
@pass_app
@click.option("--duration", "--for", type=DURATION, help="Such as 10m. Default: until resumed.")
def pause_limit(app: App, key: str, duration: float | None) -> None:
    """Start no more tasks under a limit. Running tasks finish."""
    app.inspector.pause_limit(key, duration)
    print_message(f"Paused limit {key!r}.{_describe_unused_key(app, key)}")


@limit_group.command("resume")
@_key_argument
@pass_app
def resume_limit(app: App, key: str) -> None:
    """End a limit's pause."""
    was_paused = app.inspector.resume_limit(key)
    print_message(f"Resumed limit {key!r}." if was_paused else f"Limit {key!r} is not paused.")


def _describe_unused_key(app: App, key: str) -> str:
    infos = app.inspector.list_limits(prefix=key, limit=1) if key.isprintable() else []
    if any(info.key == key and info.declared is None for info in infos):
        return " No task uses it now: compare the key with `pgtasks limit ls`."
    return ""


def _render_limits(limits: Sequence[LimitInfo]) -> RenderableType:
    headers = ["limit", ">concurrency", ">rate", ">running", ">waiting", ">oldest wait", "status"]
    rows = (
        [
            info.key,
            info.concurrency and render_number(info.concurrency),
            info.rate and f"{info.rate:,} per {format_duration(info.per)}",
            render_number(info.running),
            render_number(info.waiting).append("+" if info.capped else ""),
            None if info.oldest_wait is None else format_duration(info.oldest_wait),
            _describe_status(info),
        ]
        for info in limits
    )
    return render_table(headers, rows, "No limits are in use.")


def _describe_status(info: LimitInfo) -> RenderableType | None:
    pause = f"paused until {render_text(info.paused_until)}" if info.paused_until else "paused"
    statuses = [pause] * info.paused + ["overridden"] * bool(info.override)
    return render_text(", ".join(statuses), "bold yellow") if statuses else None
