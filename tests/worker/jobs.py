"""The app that worker processes run in these tests. Its handlers write to a journal."""

import asyncio
import ctypes
import functools
import multiprocessing
import os
import signal
import subprocess
import time
import weakref
from contextlib import suppress
from pathlib import Path

import psycopg

from pgtasks import App, Constant, DeadLetter, OwnershipLost, Restart, current
from tests.support.journal import Journal
from tests.support.workers import has_exited

app = App(schema=os.environ.get("JOBS_SCHEMA", "pgtasks"), pool_size=2)
SHORT_BACKOFF = Constant(0.01)
HANG_SECONDS = 300


def get_directory():
    return Path(os.environ["JOBS_DIRECTORY"])


def record_call(event, **details):
    Journal(get_directory() / "journal").write(event, **details)


def release(marker="go"):
    """Create the file `marker`, which unblocks the handlers that wait for it."""
    (get_directory() / marker).touch()


def wait_for_release(marker="go"):
    while not (get_directory() / marker).exists():
        time.sleep(0.01)


def sleep_with_gil(seconds):
    # Unlike CDLL, PyDLL holds the GIL during a call.
    ctypes.PyDLL(None).sleep(seconds)


@app.lifespan
def inject_startup_faults():
    if (get_directory() / "broken").exists():
        raise RuntimeError("the lifespan is broken")
    if (get_directory() / "crashing").exists():
        os.kill(os.getpid(), signal.SIGUSR1)
    if (get_directory() / "slow-start").exists():
        release("starting")
        wait_for_release()
    yield


_loops = []


@app.lifespan
async def record_event_loop():
    _loops.append(asyncio.get_running_loop())
    yield


@app.on("rescued")
def block_observer(event):
    if (get_directory() / "slow-observer").exists():
        wait_for_release()


@app.task(backoff=SHORT_BACKOFF)
def noop_task() -> int:
    return os.getpid()


@app.task(backoff=SHORT_BACKOFF)
def sleep_task(seconds: float = 0, fail_first: bool = False) -> None:
    record_call("start")
    time.sleep(seconds)
    record_call("end")
    if fail_first and current().attempt == 1:
        raise ValueError("the first attempt fails")


@app.task(backoff=SHORT_BACKOFF)
def blocking_task(marker: str = "go") -> int:
    """Block until `release(marker)`, and ignore timeouts and cancellation."""
    record_call("start")
    wait_for_release(marker)
    record_call("end")
    return os.getpid()


@app.task(backoff=SHORT_BACKOFF)
async def async_blocking_task() -> None:
    record_call("start")
    try:
        while not (get_directory() / "go").exists():
            await asyncio.sleep(0.01)
    finally:
        record_call("end")


@app.task(backoff=SHORT_BACKOFF)
def pinging_task() -> None:
    record_call("start")
    try:
        while not (get_directory() / "go").exists():
            current().ping({"done": 3})
            time.sleep(0.01)
    finally:
        record_call("end")


@app.task(backoff=SHORT_BACKOFF, isolated=True)
def isolated_subprocess_task() -> None:
    with subprocess.Popen(["sleep", str(HANG_SECONDS)]) as process:
        record_call("start", subprocess=process.pid)


@app.task(backoff=SHORT_BACKOFF)
def subprocess_task() -> int:
    """Run a subprocess that exits after `release()`."""
    script = 'while [ ! -e "$0" ]; do sleep 0.01; done'
    with subprocess.Popen(["sh", "-c", script, get_directory() / "go"]) as process:
        previous_starts = Journal(get_directory() / "journal").read("start", current())
        survivors = [
            entry.subprocess for entry in previous_starts if not has_exited(entry.subprocess)
        ]
        record_call("start", subprocess=process.pid, survivors=survivors)
    return process.returncode


@app.task(backoff=SHORT_BACKOFF, isolated=True)
async def isolated_task(steps: int = 0) -> int:
    for step in range(steps):
        current().ping(step)
        await asyncio.sleep(0.1)
    return os.getpid()


def _record_start():
    """Record a start with the live pids of previous attempts. Return whether it is the first."""
    previous_starts = Journal(get_directory() / "journal").read("start", current())
    record_call(
        "start", survivors=[entry.pid for entry in previous_starts if not has_exited(entry.pid)]
    )
    return not previous_starts


@app.task(backoff=SHORT_BACKOFF)
def unresponsive_task(hold_gil: bool = False) -> None:
    """Hang in the first attempt, and return at once in later ones."""
    if _record_start():
        (sleep_with_gil if hold_gil else time.sleep)(HANG_SECONDS)


@app.task(backoff=SHORT_BACKOFF)
async def async_unresponsive_task(block: bool = False) -> None:
    if _record_start():
        time.sleep(HANG_SECONDS if block else 0)
        while not (get_directory() / "go").exists():
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)


@app.task
async def block_event_loop(seconds: int) -> None:
    record_call("start")
    time.sleep(seconds)


@app.task
def block_interpreter(seconds: int) -> None:
    record_call("start")
    sleep_with_gil(seconds)


@app.task
def exhaust_pool(seconds: int) -> None:
    record_call("start")
    with app.db.transaction(), app.db.transaction():
        time.sleep(seconds)


@app.task(backoff=SHORT_BACKOFF)
def crashing_task() -> None:
    record_call("start")
    os.kill(os.getpid(), signal.SIGKILL)


@app.task
def record_dead_letter(letter: DeadLetter) -> None:
    record_call("letter", task_id=letter.id, reasons=[error.reason for error in letter.errors])


@app.task(backoff=SHORT_BACKOFF, max_attempts=5, dead_letter=record_dead_letter)
def failing_task() -> None:
    """Attempts 2 and 5 hang until their worker is killed, and the others raise."""
    record_call("start")
    time.sleep(HANG_SECONDS if current().attempt in (2, 5) else 0)
    raise ValueError("every attempt fails")


@app.task(backoff=SHORT_BACKOFF)
def stale_attempt_task(action: str) -> str:
    """Attempt 1 performs `action` after `release("go")`. Attempt 2 waits for "finish"."""
    ctx = current()
    record_call("start")
    if ctx.attempt > 1:
        wait_for_release("finish")
        return "second"
    wait_for_release("go")
    try:
        match action:
            case "fail":
                raise ValueError("too late")
            case "ping":
                while True:
                    ctx.ping("too late")
                    time.sleep(0.01)
            case "spawn":
                ctx.child("child", noop_task.bind())
            case "write":
                with psycopg.connect(app.conninfo) as connection:
                    noop_task.using(connection).enqueue()
                    ctx.complete(connection, "first")
        return "first"
    except OwnershipLost:
        record_call("refused")
        raise
    finally:
        record_call("end")


@app.task
def terminate_fork() -> int | None:
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[5])
    process.start()
    process.terminate()
    process.join()
    return process.exitcode


@app.task
def interrupt_fork() -> int | None:
    context = multiprocessing.get_context("fork")
    started = context.Event()
    process = context.Process(target=lambda: started.set() or time.sleep(20))
    process.start()
    started.wait()
    process.interrupt()
    process.join()
    return process.exitcode


@app.task(isolated=True)
def use_alarm() -> bool:
    """Set a signal handler, and use the event loop meanwhile."""
    received = []
    signal.signal(signal.SIGALRM, lambda *_: received.append(True))
    signal.raise_signal(signal.SIGALRM)
    return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, bool(received)), _loops[0]).result(20)


@app.task(isolated=True)
async def async_use_alarm() -> bool:
    received = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGALRM, received.set)
    signal.raise_signal(signal.SIGALRM)
    return await received.wait()


@app.task(max_attempts=1)
def counting_task(seconds: float) -> None:
    """Record how many handlers run, this one included, and ignore every stop request."""
    journal = Journal(get_directory() / "journal")
    record_call("start")
    ended_ids = {entry.id for entry in journal.read("end")}
    running = [e for e in journal.read("start") if e.id not in ended_ids and not has_exited(e.pid)]
    record_call("count", running=len(running), processes=len({entry.pid for entry in running}))
    time.sleep(seconds)
    record_call("end")


@app.task(backoff=SHORT_BACKOFF)
async def suspect_task(kills_process: bool = False, group_size: int = 0) -> None:
    """Wait for `release()`, or kill the process once `group_size` tasks have started."""
    record_call("start")
    journal = Journal(get_directory() / "journal")
    while kills_process:
        if len(journal.read("start")) >= group_size * min(current().attempt, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        await asyncio.sleep(0.05)
    while not (get_directory() / "go").exists():
        await asyncio.sleep(0.05)


class Payload:
    pass


_payloads = weakref.WeakSet()


def _wrap_in_sync_function(function):
    return functools.wraps(function)(lambda: function())


@app.task(max_attempts=1, timeout=0.05)
async def time_out_with_payload() -> None:
    _payloads.add(_payload := Payload())
    await asyncio.sleep(HANG_SECONDS)


@app.task(max_attempts=1)
@_wrap_in_sync_function
async def fail_with_payload() -> None:
    _payloads.add(_payload := Payload())
    raise ValueError("the handler fails")


@app.task
def leave_payload_in_cycle() -> None:
    _payloads.add(payload := Payload())
    payload.cycle = payload


@app.task
def count_payloads() -> int:
    return len(_payloads)


@app.task
def fan_out(count: int) -> int:
    return len(current().gather("all", [noop_task.bind() for _ in range(count)]))


_allocations = []


@app.task
def allocate_memory(megabytes: int) -> int:
    _allocations.append(b"x" * megabytes * 2**20)
    return os.getpid()


@app.batch_task(max_size=50, max_wait=0.1, max_attempts=3, backoff=SHORT_BACKOFF)
def write_rows_or_exit(items: list[int]) -> None:
    with psycopg.connect(app.conninfo) as connection:
        connection.execute(f"INSERT INTO {app.schema}.written SELECT unnest(%s::int[])", [items])
        current().complete(connection)
        if -1 in items:
            os._exit(1)


@app.batch_task(max_size=100, max_wait=0, isolated=True, backoff=SHORT_BACKOFF)
def blocking_batch(items: list[int]) -> list[int]:
    record_call("start", size=len(items))
    wait_for_release()
    return items


@app.task
def revert_step(label: str) -> None:
    record_call("revert", label=label)


@app.task(max_attempts=1)
def compensate_and_hang() -> None:
    for label in "abc":
        current().add_compensation(label, revert_step.bind(label))
    record_call("start")
    time.sleep(HANG_SECONDS)


@app.task(isolated=True, max_attempts=1)
def restart_then_fail(run_number: int) -> None:
    ctx = current()
    ctx.add_compensation("revert", revert_step.bind(f"{run_number} {ctx.is_patched('patch')}"))
    raise Restart(run_number + 1) if run_number < 3 else ValueError("last run")
