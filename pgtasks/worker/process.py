"""Child processes that load the app, and POSIX signals. No descendant outlives its parent."""

import fcntl
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pgtasks.client.client import Client
from pgtasks.client.loader import load_app
from pgtasks.errors import ConfigurationError
from pgtasks.runtime.logs import configure_child_logging
from pgtasks.runtime.settings import WorkerSettings
from pgtasks.worker.app_settings import export_settings, import_settings

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGTSTP)

# This process's ends of the pipes whose closing signals an exit. Nothing is written to them.
_parent_pipe_fds: set[int] = set()


def _close_parent_pipes() -> None:
    """A handler's fork must not keep the pipes open after its own parent has exited."""
    while _parent_pipe_fds:
        os.close(_parent_pipe_fds.pop())


os.register_at_fork(after_in_child=_close_parent_pipes)


class ChildProcess:
    """Runs `module.main()` in a new POSIX session, so that its whole process group can be killed.

    A process group alone would be a background job, which stops when it reads the terminal.
    """

    def __init__(
        self,
        module: str,
        app: Client,
        app_spec: str,
        settings: WorkerSettings,
        payload: Any,
        fds: Sequence[int],
    ) -> None:
        overrides = export_settings(app)
        child_fd, self._parent_pipe = os.pipe()
        _parent_pipe_fds.add(self._parent_pipe)
        try:
            self._popen = _spawn_interpreter(module, [child_fd, *fds])
            for fd in (child_fd, self._parent_pipe):
                _kill_group_on_pipe_close(fd, group=self._popen.pid)
        except BaseException:
            self._close_parent_pipe()
            raise
        finally:
            os.close(child_fd)
        self.pid = self._popen.pid
        self.poll = self._popen.poll
        self.is_killed = False
        assert self._popen.stdin is not None
        # Through a pipe, since a URL holds a password.
        with suppress(BrokenPipeError), self._popen.stdin as pipe:
            pickle.dump((child_fd, app_spec, overrides, settings, payload), pipe)

    def kill(self) -> None:
        """Send SIGKILL to the process group."""
        if not self.is_killed:
            self.is_killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self, timeout: float = 0) -> str:
        """Wait up to `timeout` seconds, kill the process group, and describe the exit."""
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(timeout)
        self.kill()
        self._close_parent_pipe()
        return _describe_exit(self._popen.wait())

    def _close_parent_pipe(self) -> None:
        parent_pipe, self._parent_pipe = self._parent_pipe, -1
        if parent_pipe in _parent_pipe_fds:
            _parent_pipe_fds.remove(parent_pipe)
            os.close(parent_pipe)


def initialize_child_process() -> tuple[Client, str, WorkerSettings, Any]:
    """In the child, load the app. Return it with its spec, the settings and the payload."""
    parent_pipe, app_spec, overrides, settings, payload = pickle.load(sys.stdin.buffer)
    with open(os.devnull) as null_device:
        os.dup2(null_device.fileno(), 0)
    _exit_with_parent(parent_pipe)
    # The parent decides what a signal means. Unlike SIG_IGN, a handler is not inherited.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    _reset_signals_in_forks()
    del sys.argv[1:]
    app = load_app(app_spec)
    import_settings(app, overrides)
    app.lifespans.append(configure_child_logging(settings.log_level, settings.log_format))
    # What is loaded by now stays, so the collector need not look at it again.
    gc.freeze()
    return app, app_spec, settings, payload


def _spawn_interpreter(module: str, fds: Sequence[int]) -> subprocess.Popen[bytes]:
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main()"
    # The child starts with these blocked, so one sent to every process cannot precede its handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return subprocess.Popen(
            [sys.executable, "-c", code, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            pass_fds=fds,
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def _reset_signals_in_forks() -> None:
    """A fork inherits the handlers, so `multiprocessing` could not terminate or interrupt it."""

    def unblock_signals() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def reset_signals() -> None:
        for number in STOP_SIGNALS:
            is_sigint = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_sigint else signal.SIG_DFL)
        unblock_signals()

    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS),
        after_in_parent=unblock_signals,
        after_in_child=reset_signals,
    )


def ensure_native_threads() -> None:
    """Raise `ConfigurationError` if gevent has replaced threads, which enforce the time limits."""
    if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_anything_patched():
        raise ConfigurationError(
            "a worker cannot run after gevent's monkey patching: call patch_all() in your web "
            "server's entry point, not in a module that the worker imports"
        )


def _kill_group_on_pipe_close(fd: int, group: int) -> None:
    """Have Linux send SIGKILL when the other end closes, which works even if Python is stuck."""
    if sys.platform == "linux":
        fcntl.fcntl(fd, fcntl.F_SETOWN, -group)
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)


def _exit_with_parent(parent_pipe: int) -> None:
    os.set_inheritable(parent_pipe, False)
    _parent_pipe_fds.add(parent_pipe)

    def wait_for_parent_exit() -> None:
        os.read(parent_pipe, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(
        target=wait_for_parent_exit, name="pgtasks-parent-monitor", daemon=True
    ).start()


_DUPLICATE_SIGNAL_SECONDS = 0.05


def debounce_signal_handler(callback: Callable[[], None]) -> Callable[[int, object], None]:
    """Return a handler that ignores duplicates: a wrapper may forward a group-wide signal."""
    received_at = float("-inf")

    def handle_signal(number: int, frame: object) -> None:
        nonlocal received_at
        if (now := time.monotonic()) - received_at > _DUPLICATE_SIGNAL_SECONDS:
            received_at = now
            callback()

    return handle_signal
