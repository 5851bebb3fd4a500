"""Leases, and the service that renews them."""

import ctypes
import time
from collections.abc import Sequence
from typing import Protocol

from pgtasks.client.client import Client
from pgtasks.dao.workers import WorkerRegistration, delete_worker, renew_leases
from pgtasks.db.statement import QueryExecutor
from pgtasks.runtime.service import Service

_RENEWALS_PER_LEASE = 6
# One connection for renewals, and one for crash recovery or a consumer's claim.
_POOL_SIZE = 2

# The fraction of a lease that is left when: two renewals were missed; claiming stops; exclusive
# handlers are asked to stop; and their process is killed.
RENEWAL_OVERDUE = 1 - 2.5 / _RENEWALS_PER_LEASE
STOP_CLAIMING = 0.3
STOP_EXCLUSIVE = 0.2
KILL_EXCLUSIVE = 0.1


class Lease:
    """A worker's lease by the local clock. `expires_at` may be in shared memory."""

    def __init__(self, duration: float, expires_at: ctypes.c_double | None = None) -> None:
        self.duration = duration
        # By `time.monotonic()`. Zero until the first renewal.
        self.expires_at = ctypes.c_double() if expires_at is None else expires_at

    @property
    def is_acquired(self) -> bool:
        """Whether the worker's row has been inserted."""
        return self.expires_at.value > 0

    def has_expired(self, now: float) -> bool:
        """Return whether the lease was acquired and has since run out."""
        return 0 < self.expires_at.value < now

    def is_below(self, fraction: float, now: float) -> bool:
        """Return whether at most `fraction` of the lease is left."""
        return self.expires_at.value - now <= self.duration * fraction


class LeaseHolder(Protocol):
    """A worker process or a consumer."""

    lease: Lease

    @property
    def registration(self) -> WorkerRegistration:
        """The row to insert if the holder has none."""


def renew_holders(db: QueryExecutor, holders: Sequence[LeaseHolder]) -> None:
    """Renew each lease in the database, then locally, counted from before the statement."""
    now = time.monotonic()
    renew_leases(db, [holder.registration for holder in holders])
    for holder in holders:
        holder.lease.expires_at.value = now + holder.lease.duration


class HeartbeatService(Service):
    """Renews leases on a pool of its own, and deletes the rows of removed holders."""

    name = "keeper"

    def __init__(self, app: Client, lease_duration: float) -> None:
        super().__init__()
        self._interval = lease_duration / _RENEWALS_PER_LEASE
        self.db = app.create_pool(_POOL_SIZE, read_timeout=max(self._interval, 1))
        self._holders: list[LeaseHolder] = []
        self._removed: list[LeaseHolder] = []
        self._next_renewal_at = 0.0

    def add(self, holder: LeaseHolder) -> None:
        """Start renewing the lease of `holder`."""
        self._holders.append(holder)
        self.wake()

    def remove(self, holder: LeaseHolder) -> None:
        """Delete the row of `holder`, on this thread, so that no renewal can insert it again."""
        self._removed.append(holder)
        self.wake()

    def close(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for every holder to be removed, then stop."""
        deadline = time.monotonic() + timeout
        while self._holders and time.monotonic() < deadline:
            time.sleep(0.002)
        self.stop()
        self.join(0.1)
        self.db.close()

    def run_once(self) -> float:
        """Renew the leases if that is due, and delete removed holders."""
        holders, now = list(self._holders), time.monotonic()
        has_new_holder = not all(holder.lease.is_acquired for holder in holders)
        if holders and (now >= self._next_renewal_at or has_new_holder):
            renew_holders(self.db, holders)
            self._next_renewal_at = now + self._interval
        while self._removed:
            delete_worker(self.db, self._removed[0].registration.id)
            self._holders.remove(self._removed.pop(0))
        return max(self._next_renewal_at - time.monotonic(), 0 if holders else 1)
