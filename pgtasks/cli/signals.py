"""Signal handling of `pgtasks worker` before and after the supervisor runs."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def exit_on_signal() -> None:
    """Exit with code 0 on SIGTERM or SIGINT, while no task is claimed yet.

    The handler calls `os._exit`, which the app's module cannot catch during its import.
    """
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: os._exit(0))
    # A SIGTSTP stays pending until the supervisor unblocks it and starts in quiet mode.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])


def ignore_signals() -> None:
    """Ignore SIGTERM and SIGINT, which would otherwise change the exit code during shutdown."""
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)


@contextmanager
def preserve_signal_state() -> Iterator[None]:
    """Restore the signal handlers and mask on exit, for a program that calls `main`."""
    handlers = {
        number: signal.getsignal(number)
        for number in (*_STOP_SIGNALS, signal.SIGTSTP, signal.SIGCONT)
    }
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        yield
    finally:
        for signal_number, handler in handlers.items():
            if signal.getsignal(signal_number) is not handler:
                signal.signal(signal_number, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
