"""A `psycopg_pool` pool that opens on first use, reports connection errors and survives a fork."""

import asyncio
import copy
import logging
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol, override

import psycopg_pool

from pgtasks.db.connection import Connection
from pgtasks.db.data_source import DataSource, create_data_source
from pgtasks.db.session import AsyncSession, Session
from pgtasks.db.statement import QueryExecutor, Rows, Statement
from pgtasks.errors import DatabaseUnavailable

_CHECKOUT_TIMEOUT_SECONDS = 30
# How long `close` waits for a pool thread that is in the middle of a connection attempt.
_THREAD_JOIN_TIMEOUT_SECONDS = 0.2
# How long the pool makes do with fewer connections after the server has refused one.
_REFUSAL_BACKOFF_SECONDS = 5
_MAX_ASYNC_SESSIONS = 4
_POOL_NAME = "pgtasks-pool"


class Database(QueryExecutor, Protocol):
    """What an app runs its statements on: its pool, or a test's connection."""

    async def arun(self, statement: Statement, /, **params: Any) -> Rows:
        """Run `statement` without blocking the event loop, and return its rows."""
        return await asyncio.to_thread(self.run, statement, **params)

    def try_transaction(self) -> AbstractContextManager[Session | None]:
        """Begin a transaction that may wait for user code, or yield `None` if none is available."""

    def check(self) -> None:
        """Raise `DatabaseUnavailable` or `SchemaError` unless the database is usable."""

    def close(self) -> None:
        """Close the connections that this object opened. Later use opens new ones."""


class ConnectionPool(Database):
    """Up to `size` connections for threads, and up to 4 more for `arun` on any event loop.

    A `psycopg_pool.AsyncConnectionPool` would bind those to one loop and keep tasks running on it.

    If the server refuses a connection while others work, callers wait for one of those.

    `read_timeout` is the seconds without a response after which a statement fails. It is for a
    worker's services, and also gives their statements a `lock_timeout`.
    """

    def __init__(
        self,
        source: DataSource | str,
        schema: str,
        *,
        notify: bool = True,
        size: int = 10,
        read_timeout: float | None = None,
    ) -> None:
        self.source = create_data_source(source)
        self.schema = schema
        self.notify = notify
        self._size = size
        self._open_session = partial(Session, self.source, schema, notify, read_timeout)
        self._create_state()

    def _create_state(self) -> None:
        self._state = _ProcessState(self.source, self.schema, self._size)
        weakref.finalize(self, self._state.close)

    def _get_state(self) -> _ProcessState:
        if self._state.pid != os.getpid():
            self._create_state()
        return self._state

    @override
    def run(self, statement: Statement, /, **params: Any) -> Rows:
        pool, session = self._acquire_session()
        try:
            return session.run(statement, **params)
        finally:
            self._release_session(pool, session)

    @override
    async def arun(self, statement: Statement, /, **params: Any) -> Rows:
        state = self._get_state()
        for session in state.async_sessions if time.monotonic() >= state.async_resumes_at else ():
            if not session.is_in_use:
                may_fall_back = partial(state.handle_async_refusal, session)
                if (rows := await session.try_run(statement, params, may_fall_back)) is not None:
                    return rows
                break
        # A thread doubles the latency, so it serves only what the async sessions cannot.
        return await super().arun(statement, **params)

    @override
    @contextmanager
    def transaction(self, *, has_permit: bool = False) -> Iterator[Session]:
        pool, session = self._acquire_session(has_permit)
        try:
            with session.transaction():
                yield session
        finally:
            self._release_session(pool, session)

    @override
    @contextmanager
    def try_transaction(self) -> Iterator[Session | None]:
        # The last connection stays available, because the user code may need one itself.
        permits = self._get_state().permits
        try:
            permits.get_nowait()
        except queue.Empty:
            pass
        else:
            if not permits.empty():
                with self.transaction(has_permit=True) as session:
                    yield session
                return
            permits.put(None)
        yield None

    @override
    def check(self) -> None:
        self._release_session(*self._acquire_session())

    @override
    def close(self) -> None:
        self._state.close()

    def _acquire_session(self, has_permit: bool = False) -> tuple[_SessionPool, Session]:
        state = self._get_state()
        try:
            if not has_permit:
                state.permits.get(timeout=_CHECKOUT_TIMEOUT_SECONDS)
        except queue.Empty:
            raise DatabaseUnavailable(
                f"all {self._size} connections were in use for {_CHECKOUT_TIMEOUT_SECONDS} s: "
                "increase App(pool_size=...)"
            ) from None
        try:
            pool = state.pool
            while not (pool and not pool.connect_error and (session := pool.get_session())):
                with state.lock:
                    if state.pool is pool:
                        state.pool = _SessionPool(self._open_session, self._size, state)
                    pool = state.pool
            return pool, session
        except BaseException:
            state.permits.put(None)
            raise

    def _release_session(self, pool: _SessionPool, session: Session) -> None:
        try:
            if not session.is_reusable:
                # Whatever broke one connection has probably broken the others.
                pool.close()
            pool.putconn(session.connection)
        finally:
            self._state.permits.put(None)


class _ProcessState:
    """The connections of one process. A forked child neither uses nor closes its parent's."""

    def __init__(self, source: DataSource, schema: str, size: int) -> None:
        self.pid = os.getpid()
        self.async_sessions = [
            AsyncSession(source, schema) for _ in range(min(size, _MAX_ASYNC_SESSIONS))
        ]
        self.async_resumes_at = 0.0
        self.lock = threading.Lock()
        self.pool: _SessionPool | None = None
        # One permit for each checkout, which also counts those from a pool that is now closed.
        self.permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(size):
            self.permits.put(None)
        _process_states.add(self)

    def handle_async_refusal(self, refused: AsyncSession) -> bool:
        """Return whether other connections exist. If so, send `arun` to threads for a while."""
        others = [session for session in self.async_sessions if session is not refused]
        if (self.pool and self.pool.has_connections) or any(s.holds_connection for s in others):
            self.async_resumes_at = time.monotonic() + _REFUSAL_BACKOFF_SECONDS
            return True
        return False

    def release_async_connections(self) -> bool:
        """Close the async sessions, so that threads can connect. Return whether any was open."""
        if sessions := [session for session in self.async_sessions if session.holds_connection]:
            self.async_resumes_at = time.monotonic() + _REFUSAL_BACKOFF_SECONDS
        for session in sessions:
            session.close()
        return bool(sessions)

    def close(self) -> None:
        if self.pid == os.getpid():
            for session in self.async_sessions:
                session.close()
            if self.pool:
                self.pool.close()


class _SessionPool(psycopg_pool.ConnectionPool[Connection]):
    """Closes at a connection error if it has no connection, where the base class would retry."""

    def __init__(
        self, open_session: Callable[[], Session], size: int, state: _ProcessState
    ) -> None:
        self.connect_error: Exception | None = None
        self._refusal: Exception | None = None
        self._connections: list[Connection] = []
        super().__init__(
            connection_class=_SessionConnector,
            kwargs={"connect": partial(self._open_connection, open_session, state)},
            name=_POOL_NAME,
            min_size=0,
            max_size=size,
            num_workers=1,
            timeout=_CHECKOUT_TIMEOUT_SECONDS,
            reconnect_timeout=_REFUSAL_BACKOFF_SECONDS,
            max_lifetime=math.inf,
            open=True,
        )

    @property
    def has_connections(self) -> bool:
        """Whether the pool has an open connection, idle or checked out."""
        return not self.closed and any(not connection.closed for connection in self._connections)

    def _open_connection(
        self, open_session: Callable[[], Session], state: _ProcessState
    ) -> Connection:
        try:
            session = open_session()
        except Exception as error:
            # A connection limit is no outage. In an outage the other connections fail too, which
            # closes the pool.
            if isinstance(error, DatabaseUnavailable) and (
                self.has_connections or state.release_async_connections()
            ):
                self._refusal = error
            else:
                self.connect_error = error
                self.close()
            raise
        self._refusal = None
        self._connections = [*(c for c in self._connections if not c.closed), session.connection]
        session.connection.session = session
        return session.connection

    def _wait_for_connection(self) -> Connection:
        while True:
            try:
                return self.getconn()
            except psycopg_pool.PoolTimeout:
                # Otherwise an attempt is still under way, which `connect_timeout` limits.
                if self._refusal:
                    raise copy.copy(self._refusal) from self._refusal.__cause__

    def get_session(self) -> Session | None:
        """Check a session out. Return `None` if the caller should try again with a new pool."""
        try:
            session: Session = self._wait_for_connection().session
        except psycopg_pool.PoolClosed:
            if self.connect_error:
                raise copy.copy(self.connect_error) from self.connect_error.__cause__
            return None
        except DatabaseUnavailable:
            raise
        except BaseException:
            # After a KeyboardInterrupt, the abandoned request would still receive a connection.
            self.close()
            raise
        if not session.is_disconnected():
            return session
        self.close()
        self.putconn(session.connection)
        return None

    @override
    def close(self, timeout: float = _THREAD_JOIN_TIMEOUT_SECONDS) -> None:
        # A pool thread cannot join itself.
        if threading.current_thread().name.startswith(_POOL_NAME):
            threading.Thread(target=self.close, name="pgtasks-close", daemon=True).start()
        else:
            super().close(timeout)

    @override
    def __del__(self) -> None:
        """Do nothing: the base class takes locks and joins threads, even in a forked child."""


class _SessionConnector(Connection):
    """The pool's `connection_class`, which delegates to the function in the pool's `kwargs`."""

    @override
    @classmethod
    def connect(cls, conninfo: str = "", **kwargs: Any) -> Any:
        return kwargs["connect"]()


def _is_from_another_pool(record: logging.LogRecord) -> bool:
    """Drop the records about pgtasks' pools: one for each checkout, and errors that are raised."""
    names = (record.threadName, *(record.args or ()))
    return not any(isinstance(name, str) and name.startswith(_POOL_NAME) for name in names)


def _stop_threads_before_fork() -> None:
    """Close the pools if only their threads would make `os.fork` warn. They reopen on use."""
    threads = [t for t in threading.enumerate() if t is not threading.current_thread()]
    if not all(thread.name.startswith(_POOL_NAME) for thread in threads):
        return
    for state in list(_process_states):
        if state.pool and state.pid == os.getpid():
            state.pool.close()
    wait_for_thread_exit(threads)


def wait_for_thread_exit(threads: list[threading.Thread]) -> None:
    """Wait briefly until `os.fork` no longer counts `threads`: Linux lists one after its join."""
    deadline = time.monotonic() + _THREAD_JOIN_TIMEOUT_SECONDS
    for thread in threads:
        while os.path.exists(f"/proc/self/task/{thread.native_id}") and time.monotonic() < deadline:
            time.sleep(0.001)


_process_states = weakref.WeakSet[_ProcessState]()
os.register_at_fork(before=_stop_threads_before_fork)
logging.getLogger("psycopg.pool").addFilter(_is_from_another_pool)
