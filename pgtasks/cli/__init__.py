"""The `pgtasks` command."""

import io
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from pgtasks.cli.signals import exit_on_signal, preserve_signal_state

# Lazy, so that `pgtasks worker` installs its signal handlers before it imports click.
lazy from pgtasks.cli.group import cli


def main(args: Sequence[str] | None = None, prog_name: str = "pgtasks") -> None:
    """Run the command line `args`, by default `sys.argv[1:]`, and exit with its exit code."""
    if args is None and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8
    with nullcontext() if args is None else preserve_signal_state():
        args = list(sys.argv[1:] if args is None else args)
        if args[:1] == ["worker"]:
            exit_on_signal()
        cli.main(args, prog_name)
