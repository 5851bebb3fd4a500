"""The pull consumer API, for programs that have their own loop."""

import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NoReturn, Self

from pgtasks.client.client import Client
from pgtasks.codec import decode_json, encode_json
from pgtasks.dao.due_work import select_revoked_claims
from pgtasks.dao.tasks.claim import select_next_due_time
from pgtasks.errors import ConfigurationError, InvalidOption, OwnershipLost
from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.limit_pauses import build_deferral
from pgtasks.model.options import MAX_METADATA_BYTES, load_options
from pgtasks.model.outcomes import INTERRUPTED, NO_RESULT, Completed, Outcome
from pgtasks.model.task import Reason
from pgtasks.runtime.classification import Failure
from pgtasks.runtime.consumer_service import ConsumerService
from pgtasks.runtime.service import MAX_POLL_INTERVAL, MIN_POLL_INTERVAL
from pgtasks.runtime.settings import MAX_CONCURRENCY, Queues, WorkerSettings
from pgtasks.validation import Duration, convert_to_seconds, validate_boolean, validate_integer


class Consumer:
    """What `app.consumer()` returns. It claims tasks of any name, and is thread-safe.

    It connects on first use. Close it, or use it in `with`.
    """

    def __init__(self, app: Client, queues: Queues = None, **options: Any) -> None:
        for name in options.keys() - {"strict", "lease"}:
            raise InvalidOption(f"a consumer has no setting {name!r}; there are: strict, lease")
        self.app = app
        self._settings = WorkerSettings.parse(queues, concurrency=1, **options)
        self._service: ConsumerService | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def claim(
        self, n: int = 1, wait: Duration = 0, *, fill: bool = False
    ) -> list[ConsumerDelivery]:
        """Claim up to `n` tasks. Wait at most `wait` for the first, then return an empty list.

        With `fill`, wait at most `wait` for all `n`, then return those that have arrived. Their
        timeouts start at the return. A task with a rate limit ends the wait, because its claim
        counts as its start.
        """
        validate_integer(n, "the number of tasks to claim", maximum=MAX_CONCURRENCY)
        deadline = time.monotonic() + convert_to_seconds(wait, "wait")
        min_count = n if validate_boolean(fill, "fill") else 1
        service, poll_interval = self._get_service(), MIN_POLL_INTERVAL
        held: list[ClaimedTask] = []
        claimed: list[ClaimedTask] = []
        try:
            while not service.is_stopped:
                wakeup_count = service.wakeup.count
                due_work = service.run_maintenance()
                claimed = [] if due_work.status == "quiet" else service.claim_tasks(n - len(held))
                remaining = deadline - time.monotonic()
                if (
                    len(held) + len(claimed) >= min_count
                    or remaining <= 0
                    or any(map(_has_rate_limit, claimed))
                ):
                    held = service.resume_tasks(held)
                    if (started := service.start_tasks(held + claimed)) or remaining <= 0:
                        return [ConsumerDelivery(self, service, task) for task in started]
                    held = []
                    continue
                service.hold_tasks(claimed)
                held += claimed
                due_times = (due_work.delayed, due_work.admission)
                delays = [max(at - due_work.now, 0.002) for at in due_times if at is not None]
                timeout = min(remaining, poll_interval, *delays)
                # One notification can stand for several commits, so polling is quick after each.
                was_woken = service.wakeup.wait(wakeup_count, timeout)
                poll_interval = (
                    MIN_POLL_INTERVAL if was_woken else min(poll_interval * 2, MAX_POLL_INTERVAL)
                )
        except BaseException:
            if held or claimed:
                service.abandon_tasks(held + claimed)
            raise
        return []

    def complete_many(
        self, deliveries: Iterable[ConsumerDelivery], results: Iterable[Any] | None = None
    ) -> None:
        """Complete `deliveries` in one transaction, each with the result at its position.

        Raises:
            InvalidOption: A delivery is repeated or not of this consumer, or `results` has another
                length. Nothing is stored.
            InvalidValue: A result or a row cannot be stored. Nothing is stored.
            OwnershipLost: Some tasks were cancelled, were lost or had an outcome already. The
                others are completed.
        """
        deliveries = list(deliveries)
        if isinstance(results, str | bytes | Mapping) or not isinstance(results, Iterable | None):
            raise InvalidOption(f"results must be a list or None, not {results!r:.80}")
        values = [None] * len(deliveries) if results is None else list(results)
        if len(values) != len(deliveries):
            raise InvalidOption(
                f"there are {len(deliveries)} deliveries and {len(values)} results: "
                "pass one result for each delivery, in the same order"
            )
        outcomes: dict[ClaimedTask, Outcome] = {}
        for delivery, value in zip(deliveries, values, strict=True):
            if not isinstance(delivery, ConsumerDelivery) or delivery._consumer is not self:
                raise InvalidOption(
                    f"{delivery!r:.80} is not a delivery of this consumer's claim()"
                )
            if delivery._task in outcomes:
                raise InvalidOption(f"deliveries has task {delivery.id} twice: pass each once")
            outcomes[delivery._task] = delivery._build_completion(value)
        if outcomes and (unstored := deliveries[0]._service.store_outcomes(outcomes)):
            descriptions = "; ".join(map(_describe_lost_task, unstored[:10]))
            raise OwnershipLost(
                f"{len(unstored)} of {len(outcomes)} tasks were not completed: {descriptions}"
            )

    def next_due(self) -> datetime | None:
        """Return when the next task is claimable, which may be past, or `None` if none waits."""
        service = self._get_service()
        service.run_maintenance()
        due_at = service.get_first_ready_time() or select_next_due_time(
            service.session.db, service.session.registration.queues
        )
        return None if due_at is None else datetime.fromtimestamp(due_at, UTC)

    def close(self) -> None:
        """Release unfinished deliveries, as a worker's shutdown does, and end the lease."""
        with self._lock:
            service, self._service, self._is_closed = self._service, None, True
        if service:
            service.close()

    def __enter__(self) -> Self:
        self._get_service()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_service(self) -> ConsumerService:
        with self._lock:
            if self._is_closed:
                raise ConfigurationError("this consumer is closed: get another from app.consumer()")
            if self._service is None:
                service = ConsumerService(self.app, self._settings)
                service.start()
                # A consumer that is dropped unclosed must not keep its tasks for ever.
                weakref.finalize(self, service.abandon)
                self._service = service
            return self._service


class ConsumerDelivery:
    """One claimed task. Once it has an outcome or was lost, each method raises `OwnershipLost`."""

    def __init__(self, consumer: Consumer, service: ConsumerService, task: ClaimedTask) -> None:
        # The reference to the consumer keeps its lease alive.
        self._consumer = consumer
        self._service = service
        self._task = task
        self.id = task.id
        self.name = task.name
        self.queue = task.queue
        self.attempt = task.attempt
        self.max_attempts = task.max_attempts
        self.deliveries = task.deliveries
        self.defers = task.defers or 0

    @cached_property
    def args(self) -> dict[str, Any]:
        """The arguments as plain JSON values, keyed by parameter name."""
        return dict(decode_json(self._task.args))

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The metadata that the task was enqueued with."""
        return dict(decode_json(self._task.metadata or "{}"))

    def complete(self, result: Any = None) -> None:
        """Complete the task. Raise `InvalidValue` if `result` or the row cannot be stored."""
        self._store_outcome(self._build_completion(result))

    def fail(self, error: BaseException | str = "", delay: Duration | None = None) -> None:
        """Fail this attempt. The next is due after `delay`, or after the task's backoff."""
        seconds = None if delay is None else convert_to_seconds(delay, "delay")
        self._store_outcome(Failure(Reason.ERROR, _to_exception(error), delay=seconds))

    def defer(self, delay: Duration | None = None, pause_limit: str | None = None) -> None:
        """Deliver the task again after `delay`, or its `defer_backoff`, and spend no attempt.

        `pause_limit` pauses that limit of the task for as long. Another key raises `InvalidOption`.
        """
        seconds = None if delay is None else convert_to_seconds(delay, "delay")
        self._store_outcome(build_deferral(self._task, seconds, pause_limit))

    def archive(self, error: BaseException | str = "") -> None:
        """Archive the task, however many attempts it has left."""
        self._store_outcome(Failure(Reason.SKIP_RETRY, _to_exception(error), is_retryable=False))

    def ping(self, progress: Any = None) -> None:
        """Check that the claim is still valid, renew `stall_timeout`, and store `progress`."""
        service, task = self._service, self._task
        encoded = (
            None if progress is None else encode_json(progress, "progress", MAX_METADATA_BYTES)
        )
        if not service.owns_task(task):
            self._raise_ownership_lost()
        service.session.executor.record_ping(task)
        if any(select_revoked_claims(service.session.db, [task])):
            # The row overrides this outcome: a cancelled task ends, and a lost one is unchanged.
            service.store_outcome(task, INTERRUPTED)
            self._raise_ownership_lost()
        if encoded is not None:
            task.progress = encoded
            service.session.store_progress([task])

    def _build_completion(self, result: Any) -> Completed:
        if result is None:
            return NO_RESULT
        if definition := self._consumer.app.handlers.get(self.name):
            return Completed(definition.codec.encode_result(result))
        return Completed(encode_json(result, "the result"))

    def _store_outcome(self, outcome: Outcome | Failure) -> None:
        service, task = self._service, self._task
        outcome = service.session.executor.build_outcome(task, outcome)
        if not (
            service.owns_task(task) and service.store_outcome(task, outcome, raise_if_refused=True)
        ):
            self._raise_ownership_lost()

    def _raise_ownership_lost(self) -> NoReturn:
        raise OwnershipLost(_describe_lost_task(self._task))

    def __repr__(self) -> str:
        return f"<Delivery of task {self.id}, attempt {self.attempt}>"


def _describe_lost_task(task: ClaimedTask) -> str:
    reason = task.stop_reason
    return f"task {task.id} {reason.value if reason else 'already has an outcome, or was released'}"


def _has_rate_limit(task: ClaimedTask) -> bool:
    return any(limit.rate for limit in load_options(task.options).limits)


def _to_exception(error: BaseException | str) -> BaseException:
    return error if isinstance(error, BaseException) else Exception(error)
