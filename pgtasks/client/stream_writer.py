"""The buffer behind `ctx.write_stream`, and the thread that stores it while the handler runs."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from pgtasks.client.replay import Replay, get_enclosing_key
from pgtasks.dao.batches import describe_error, isolate_statement, run_with_bisection
from pgtasks.dao.tasks.lock import generate_lock_attempts
from pgtasks.dao.workflows.streams import AppendResult, append_stream_items, select_latest_step_key
from pgtasks.db.pool import Database
from pgtasks.db.statement import MAX_BATCH_ROWS, QueryExecutor
from pgtasks.errors import BadResult, OwnershipLost, RowLockedError
from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.streams import MAX_STREAM_BYTES, STREAM_FULL_MESSAGE, StreamBatch, get_item_size

logger = logging.getLogger("pgtasks")

_MIN_FLUSH_INTERVAL = 0.01
_RETRY_DELAY = 1.0
_LOCK_TIMEOUT = 15
_IDLE_TIMEOUT = 5


class StreamWriter:
    """The writes of one delivery that are not known to be stored.

    The stream is flushed before each step is stored. So when a replay reaches a stored step, an
    earlier delivery has stored the writes that precede it. Until the replay has reached the latest
    stored step, writes are withheld, and each stored step discards them.
    """

    def __init__(
        self, task: ClaimedTask, replay: Replay, on_write: Callable[[StreamWriter], None]
    ) -> None:
        self.task = task
        self._replay = replay
        self._on_write = on_write
        self._lock = threading.Lock()
        self._values: list[str] = []
        # Each value has the key of the step whose function wrote it, or None.
        self._withheld: list[tuple[str | None, str]] = []
        self._is_replaying = task.may_have_steps
        self._latest_key: str | None = None
        self._stored_count = 0
        # The size of earlier deliveries' items is unknown until the first flush.
        self._stored_size = self._buffered_size = 0
        self._is_owned = True
        self._is_closed = self._is_full = False
        # When the flusher may try again after an error, by `time.monotonic()`.
        self.retry_at = 0.0
        replay.on_stored_step = self._discard_replayed_writes

    @property
    def needs_flush(self) -> bool:
        """Whether the flusher has work to do for this stream."""
        is_writable = self._is_owned and not (self._is_closed or self._is_full)
        return is_writable and bool(self._values or (self._withheld and not self._latest_key))

    def write(self, value: str) -> None:
        """Buffer the encoded `value`, without I/O."""
        size = get_item_size(value)
        with self._lock:
            self._ensure_writable()
            # A withheld value may repeat a stored one.
            stored_size = 0 if self._is_replaying else self._stored_size
            if stored_size + self._buffered_size + size > MAX_STREAM_BYTES:
                raise BadResult(f"ctx.write_stream: {STREAM_FULL_MESSAGE}")
            self._buffered_size += size
            if self._is_replaying:
                self._withheld.append((get_enclosing_key(), value))
            else:
                self._values.append(value)
        self._on_write(self)

    def flush(self, db: Database) -> None:
        """Store every write so far, on the calling thread."""
        with self._lock:
            self._release_withheld()
        for _ in generate_lock_attempts(_LOCK_TIMEOUT):
            if not (batch := self.get_batch()):
                return
            with isolate_statement(db):
                result = append_stream_items(db, [batch])[batch.task_id]
            self.acknowledge(batch, result)
            self._ensure_writable()
            if result.stored_count >= batch.end:
                return
        raise RowLockedError(
            f"task {self.task.id} was locked by another transaction for {_LOCK_TIMEOUT} s"
        )

    def close(self) -> StreamBatch | None:
        """Refuse further writes, and return those that have to be stored with the outcome."""
        with self._lock:
            self._is_closed = True
            self._release_withheld()
        return self.get_batch()

    @property
    def is_empty(self) -> bool:
        """Whether every write is stored or discarded."""
        return not (self._values or self._withheld)

    def get_batch(self, max_count: int | None = None) -> StreamBatch | None:
        """Return up to `max_count` of the oldest values. They stay until `acknowledge`."""
        task = self.task
        with self._lock:
            start, values = self._stored_count, self._values[:max_count]
        return StreamBatch(task.id, task.token, task.attempt, start, values) if values else None

    def acknowledge(self, batch: StreamBatch, result: AppendResult) -> None:
        """Remove the values that `result` reports as stored."""
        with self._lock:
            self._is_owned &= result.is_owned
            self._is_full |= result.is_full(batch)
            if (count := result.stored_count - self._stored_count) > 0:
                self._buffered_size -= sum(map(get_item_size, self._values[:count]))
                del self._values[:count]
                self._stored_count, self._stored_size = result.stored_count, result.stream_size

    def load_latest_key(self, db: QueryExecutor) -> None:
        """If writes are withheld, read once which step ends the replay."""
        if self._withheld and not self._latest_key:
            key = select_latest_step_key(db, self.task.id)
            with self._lock:
                self._latest_key = key
                if key is None or self._replay.has_reached(key):
                    self._end_replay()

    def _discard_replayed_writes(self, key: str) -> None:
        with self._lock:
            # A concurrent step's writes are not covered by the step `key`.
            scopes = (None, get_enclosing_key())
            replayed = [value for scope, value in self._withheld if scope in scopes]
            self._buffered_size -= sum(map(get_item_size, replayed))
            self._withheld = [entry for entry in self._withheld if entry[0] not in scopes]
            if key == self._latest_key:
                self._end_replay()
        if self.needs_flush:
            self._on_write(self)

    def _end_replay(self) -> None:
        self._is_replaying = False
        self._release_withheld()

    def _release_withheld(self) -> None:
        self._values += [value for _, value in self._withheld]
        self._withheld = []

    def _ensure_writable(self) -> None:
        if self._is_closed or not self._is_owned:
            raise OwnershipLost(
                f"attempt {self.task.attempt} of task {self.task.id} has ended, "
                "so it cannot write to the stream"
            )
        if self._is_full:
            raise BadResult(f"ctx.write_stream: {STREAM_FULL_MESSAGE}")


class StreamFlusher:
    """Stores the buffers of a process's streams together. Its thread exits when idle."""

    def __init__(self, get_db: Callable[[], Database]) -> None:
        self._get_db = get_db
        self._condition = threading.Condition()
        self._writers: set[StreamWriter] = set()
        self._is_running = False

    def schedule_flush(self, writer: StreamWriter) -> None:
        """Have the thread store the buffer of `writer` soon."""
        with self._condition:
            self._writers.add(writer)
            self._condition.notify()
            if not self._is_running:
                # If no thread can start, the buffer is still stored with the outcome.
                with suppress(RuntimeError):
                    threading.Thread(target=self._run, name="pgtasks-streams", daemon=True).start()
                    self._is_running = True

    def _run(self) -> None:
        while True:
            with self._condition:
                if not self._condition.wait_for(lambda: self._writers, _IDLE_TIMEOUT):
                    self._is_running = False
                    return
                started_at = time.monotonic()
                writers = [w for w in self._writers if w.needs_flush and w.retry_at <= started_at]
            try:
                self._flush_writers(writers)
            except Exception as error:
                self._back_off(writers, error)
            with self._condition:
                self._writers = {writer for writer in self._writers if writer.needs_flush}
            time.sleep(max(started_at + _MIN_FLUSH_INTERVAL - time.monotonic(), 0))

    def _flush_writers(self, writers: list[StreamWriter]) -> None:
        # A task that was rescued and claimed again has two writers, until the first is refused.
        writers_by_id = {writer.task.id: writer for writer in writers}

        def flush_group(db: QueryExecutor, ids: list[int]) -> list[int]:
            for id in ids:
                writers_by_id[id].load_latest_key(db)
            batches = [b for id in ids if (b := writers_by_id[id].get_batch(MAX_BATCH_ROWS))]
            results = append_stream_items(db, batches)
            for batch in batches:
                writers_by_id[batch.task_id].acknowledge(batch, results[batch.task_id])
            return ids

        if writers:
            report = run_with_bisection(self._get_db(), writers_by_id, flush_group)
            for id, failure in report.failures.items():
                self._back_off([writers_by_id[id]], failure.error)

    def _back_off(self, writers: list[StreamWriter], error: Exception) -> None:
        for writer in writers:
            if not writer.retry_at:
                cause = describe_error(error)
                logger.warning("the stream of task %d stays buffered: %s", writer.task.id, cause)
            writer.retry_at = time.monotonic() + _RETRY_DELAY
