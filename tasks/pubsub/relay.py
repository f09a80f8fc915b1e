"""Move one subscription's messages into the journal: pull, append, ack.

Pulls and acks overlap the append, and the journal gets messages in the order in which their pulls ended. Several pulls
can be outstanding, which keeps each key's order because Pub/Sub gives out no more of a key until the last are acked.
Another thread renews the leases (ack deadlines) of the messages in memory. A message is acked only after its commit.
None is nacked, because a nack uses up a delivery attempt, and Pub/Sub redelivers an unacked message anyway.
A message that waits for a strict projector stays leased and unacked, while the others go on.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from queue import Empty, Queue
from threading import Condition, Event, Thread

from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential

from models.events.message import Message
from models.quantities import counted
from tasks.db.errors import Outage, Problem
from tasks.ingest.intake import Appender
from tasks.pubsub import pull_count
from tasks.pubsub.subscription import Delivery, Subscription
from tasks.runtime.timing import Timing

log = logging.getLogger(__name__)

MAX_WAITING_BYTES = 8_000_000
_BACKOFF = wait_exponential(multiplier=0.1, max=1)
_MAX_HOLD_SECONDS = 600.0  # Leases then lapse, so that a bridge that can reach the database gets the messages.
_UNACKED_BATCHES = 8
_STUCK_SECONDS = 30.0


class _Stopped(Exception):
    """The relay was stopped while a step waited to retry."""


class Relay:
    def __init__(self, subscription: Subscription, journal: Appender, batch_size: int, timing: Timing) -> None:
        self.subscription = subscription
        self.ever_pulled = False
        self.crash: Exception | None = None
        self.problems: dict[str, Problem] = {}  # The latest failure of each step, until that step succeeds.
        self._journal = journal
        self._batch_size = batch_size
        self._timing = timing
        self._changed = Condition()  # Guards `_waiting`, `_appending` and `_pulls_over`.
        self._waiting: deque[Delivery] = deque()
        self._appending: list[Delivery] = []
        self._numbers = count()
        self._unchecked: dict[int, str] = {}  # Ack ids of messages that wait for a strict projector, by message index.
        self._line_is_full = False
        self._committed: Queue[list[str] | None] = Queue(maxsize=_UNACKED_BATCHES)
        self._stopping = Event()
        self._stopped_at = 0.0
        self._pulls_over = False
        self._wanted_pulls = 1
        self._pullers: dict[int, Thread] = {}  # By number. A puller beyond `_wanted_pulls` ends after its pull.
        self._appender, self._acker, self._leaser = map(
            self._thread, (self._keep_appending, self._keep_acking, self._keep_leasing)
        )

    def _thread(self, step: Callable[[], None]) -> Thread:
        return Thread(target=self._record_crash, args=[step], daemon=True)

    def start(self) -> None:
        for thread in (self._appender, self._acker, self._leaser):
            thread.start()
        with self._changed:
            self._start_pullers()

    def _start_pullers(self) -> None:
        for number in set(range(self._wanted_pulls)) - self._pullers.keys():
            self._pullers[number] = self._thread(partial(self._keep_pulling, number))
            self._pullers[number].start()

    def stop(self) -> None:
        self._stopped_at = time.monotonic()
        self._stopping.set()
        with self._changed:
            self._changed.notify_all()

    def drain(self) -> None:
        """After `stop`: wait until what was pulled is appended and acked, or the time for that has run out."""
        with self._changed:
            pullers = list(self._pullers.values())
        for puller in pullers:
            puller.join(max(0, self._stopped_at + self._timing.bridge_last_pull - time.monotonic()))
        with self._changed:
            self._pulls_over = True
            self._changed.notify_all()
        for thread in (self._appender, self._acker):
            thread.join(max(0, self._stopped_at + self._timing.bridge_drain - time.monotonic()))

    @property
    def problem(self) -> str | None:
        """Why messages are not flowing, if they are not."""
        if problems := list(self.problems.values()):
            return "; ".join(map(str, problems))
        if any(time.monotonic() - delivery.pulled_at > _STUCK_SECONDS for delivery in self._held()):
            return f"messages from {self.subscription.path} have waited over {_STUCK_SECONDS:g} s for the journal"
        return self.unchecked if self._line_is_full else None

    @property
    def unchecked(self) -> str | None:
        """Which messages wait for a strict projector, if any do."""
        if waiting := self._journal.line.waiting:
            held = counted(len(self._unchecked), "message")
            return f"{held} from {self.subscription.path} must wait, the first because {waiting[0][1]}"
        return None

    def _record_crash(self, step: Callable[[], None]) -> None:
        try:
            step()
        except _Stopped:
            pass
        except Exception as error:
            self.crash = error

    def _keep_pulling(self, number: int) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._stopping.is_set() or self._has_room())
                if self._stopping.is_set() or number >= self._wanted_pulls:
                    del self._pullers[number]
                    return
            self._retry("pull", self._pull)

    def _has_room(self) -> bool:
        return (
            "append" not in self.problems
            and not self._line_is_full
            and sum(len(delivery.messages) for delivery in self._waiting) < self._batch_size
            and sum(delivery.size for delivery in self._waiting) < MAX_WAITING_BYTES
        )

    def _pull(self) -> None:
        # A pull that does not wait shows at once whether Pub/Sub is reachable.
        delivery = self.subscription.pull(wait=self.ever_pulled and "pull" not in self.problems)
        self.ever_pulled = True
        with self._changed:
            self._wanted_pulls = pull_count.adapted(self._wanted_pulls, delivery, self._batch_size, MAX_WAITING_BYTES)
            if delivery.messages:
                self._waiting.append(delivery)
                self._start_pullers()
                self._changed.notify_all()

    def _keep_appending(self) -> None:
        try:
            while (deliveries := self._take_waiting()) or not self._pulls_over or self._waiting:
                messages = [message for delivery in deliveries for message in delivery.messages]
                ack_ids = [ack_id for delivery in deliveries for ack_id in delivery.ack_ids]
                for message in messages:  # Events inherit their message's index, which links them to its ack id.
                    message.index = next(self._numbers)
                for start in range(0, len(messages) or 1, self._batch_size):  # An empty batch retries waiting events.
                    batch = slice(start, start + self._batch_size)
                    on_commit = partial(self._ack_committed, messages[batch], ack_ids[batch])
                    self._retry("append", partial(self._journal.append, messages[batch], on_commit))
        finally:
            self._committed.put(None)

    def _ack_committed(self, messages: list[Message], ack_ids: list[str]) -> None:
        unacked = self._unchecked | {message.index: ack_id for message, ack_id in zip(messages, ack_ids, strict=True)}
        waiting = {parsed.message.index for parsed, _ in self._journal.line.waiting}
        self._unchecked = {number: unacked.pop(number) for number in waiting}
        self._line_is_full = self._journal.line.is_full
        if unacked:
            self._committed.put(list(unacked.values()))

    def _take_waiting(self) -> list[Delivery]:
        """As many whole deliveries as fit a batch, or a single larger one. Empty if none comes in time."""
        with self._changed:
            self._appending = []
            self._changed.notify_all()
            retry = self._timing.waiting_retry if self._unchecked else None
            self._changed.wait_for(lambda: self._waiting or self._pulls_over, retry)
            self._gather()
            room = self._batch_size
            while self._waiting and (not self._appending or len(self._waiting[0].messages) <= room):
                self._appending.append(self._waiting.popleft())
                room -= len(self._appending[-1].messages)
            self._changed.notify_all()
            return self._appending

    def _gather(self) -> None:
        """Large batches drain a backlog faster, so wait for more pulls as long as they arrive in quick succession."""
        ends = time.monotonic() + self._timing.bridge_gather
        while self._waiting and self._waiting[-1].age >= self._timing.bridge_behind and self._has_room():
            left = min(ends, self._waiting[-1].pulled_at + self._timing.bridge_next_pull) - time.monotonic()
            if left <= 0 or self._stopping.is_set():
                return
            self._changed.wait(left)

    def _keep_acking(self) -> None:
        """Ack committed batches. Batches that commit during one request are combined in the next."""
        batches: list[list[str] | None] = []
        while None not in batches:
            try:
                batches = [self._committed.get(timeout=_STUCK_SECONDS)]
                batches += [self._committed.get() for _ in range(self._committed.qsize())]
                self.subscription.acknowledge([ack_id for batch in batches for ack_id in batch or ()])
            except Empty:  # Messages whose ack failed have been redelivered by now, so clear that failure.
                self._succeeded("ack")
            except Problem as problem:
                self._failed("ack", problem, "the messages will be redelivered and dropped as duplicates")
            else:
                self._succeeded("ack")

    def _keep_leasing(self) -> None:
        """Lease each pull as it arrives, which replaces the subscription's longer ack deadline, and then renew it."""
        leased: set[Delivery] = set()
        renew_at = 0.0
        while self._appender.is_alive():
            if time.monotonic() >= renew_at:
                leased.clear()
                renew_at = time.monotonic() + self._timing.bridge_renewal
                self._lease(list(self._unchecked.values()))  # No time limit: no other bridge could append them.
            with self._changed:
                self._changed.wait_for(lambda: not leased.issuperset(self._held()), renew_at - time.monotonic())
                due = [delivery for delivery in self._held() if delivery not in leased]
            leased.update(due)
            self._lease([ack_id for delivery in filter(self._worth_holding, due) for ack_id in delivery.ack_ids])

    def _lease(self, ack_ids: list[str]) -> None:
        with suppress(Problem):  # The messages may be acked by now. If Pub/Sub is failing, the pull reports it.
            self.subscription.extend(ack_ids, self._timing.bridge_lease)

    def _worth_holding(self, delivery: Delivery) -> bool:
        """Hold messages through an outage. Any other failure may be this bridge's own, so let another try them."""
        problem = self.problems.get("append")
        passing = problem is None or isinstance(problem, Outage)
        return passing and time.monotonic() - delivery.pulled_at < _MAX_HOLD_SECONDS

    def _held(self) -> list[Delivery]:
        with self._changed:
            return [*self._appending, *self._waiting]

    def _retry(self, step: str, work: Callable[[], object]) -> None:
        """Repeat `work` with backoff until it succeeds or the relay is stopped."""

        def record(attempt: RetryCallState) -> None:
            problem = attempt.outcome and attempt.outcome.exception()
            assert isinstance(problem, Problem)
            self._failed(step, problem, "trying again until it works")

        Retrying(self._sleep, wait=_BACKOFF, retry=retry_if_exception_type(Problem), after=record)(work)
        self._succeeded(step)

    def _failed(self, step: str, problem: Problem, consequence: str) -> None:
        if str(self.problems.get(step)) != str(problem):
            log.warning("%s; %s", problem, consequence)
        self.problems[step] = problem

    def _succeeded(self, step: str) -> None:
        if self.problems.pop(step, None):
            log.info("%s: can %s again", self.subscription.path, step)

    def _sleep(self, seconds: float) -> None:
        if self._stopping.wait(seconds):
            raise _Stopped
