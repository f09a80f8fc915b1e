"""Move one subscription's messages into the journal: pull, append, ack.

Each step has a thread, so the next pulls and the last acks overlap the append. There is one of each, joined by queues,
so the journal gets messages in the order they were pulled. Nothing is acked before its commit and nothing is ever
nacked, because a nack uses up a delivery attempt. Whatever is let go without an ack comes back by itself.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import Empty, Queue
from threading import Condition, Event, Thread

from models.message import Message
from tasks.errors import Outage, Problem
from tasks.pubsub.subscription import Delivery, Subscription

log = logging.getLogger(__name__)

MAX_WAITING_BYTES = 8_000_000
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0
_LEASE_SECONDS = 20
_RENEW_SECONDS = 3.0  # Twice this is less than the shortest ack deadline that a subscription can have.
_BEHIND_SECONDS = 1.0  # Messages that are older when pulled are a backlog.
_GATHER_SECONDS, _NEXT_PULL_SECONDS = 1.0, 0.1
_STUCK_SECONDS = 30.0
_GIVE_WAY_SECONDS = 600.0  # After this long another bridge, which may reach the database, gets its turn.
_LAST_PULL_SECONDS = 0.5  # A pull that takes longer is idle.
_DRAIN_SECONDS = 8.0  # Docker and Cloud Run kill a process 10 s after SIGTERM.

Append = Callable[[list[Message], Callable[[], None]], object]


class Relay:
    def __init__(self, subscription: Subscription, append: Append, batch_size: int) -> None:
        self.subscription = subscription
        self.ever_pulled = False
        self.crash: Exception | None = None
        self.problems: dict[str, Problem] = {}  # By step: why it last failed, until it works again.
        self._append = append
        self._batch_size = batch_size
        self._changed = Condition()
        self._waiting: deque[Delivery] = deque()
        self._appending: list[Delivery] = []
        self._committed: Queue[list[str] | None] = Queue(maxsize=2)
        self._stopping = Event()
        self._stopped_at = 0.0
        self._pulls_over = False
        self._puller, self._appender, self._acker = (
            Thread(target=self._guarded, args=[step], daemon=True)
            for step in (self._keep_pulling, self._keep_appending, self._keep_settling)
        )

    def start(self) -> None:
        for thread in (self._puller, self._appender, self._acker):
            thread.start()

    def stop(self) -> None:
        self._stopped_at = time.monotonic()
        self._stopping.set()
        with self._changed:
            self._changed.notify_all()

    def drain(self) -> None:
        """After `stop`: wait until what was pulled is appended and acked, but not for ever."""
        self._puller.join(max(0, self._stopped_at + _LAST_PULL_SECONDS - time.monotonic()))
        with self._changed:
            self._pulls_over = True
            self._changed.notify_all()
        for thread in (self._appender, self._acker):
            thread.join(max(0, self._stopped_at + _DRAIN_SECONDS - time.monotonic()))

    @property
    def problem(self) -> str | None:
        """Why messages are not flowing, if they are not."""
        if problems := list(self.problems.values()):
            return "; ".join(map(str, problems))
        if any(time.monotonic() - delivery.pulled_at > _STUCK_SECONDS for delivery in self._held()):
            return f"messages from {self.subscription.path} have waited over {_STUCK_SECONDS:g} s for the journal"
        return None

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:
            self.crash = error

    def _keep_pulling(self) -> None:
        while self._wait_for_room() and self._insist("pull", self._pull, Problem):
            pass

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopping.is_set() or self._has_room())
        return not self._stopping.is_set()

    def _has_room(self) -> bool:
        return (
            "append" not in self.problems
            and sum(len(delivery.messages) for delivery in self._waiting) < self._batch_size
            and sum(delivery.size for delivery in self._waiting) < MAX_WAITING_BYTES
        )

    def _pull(self) -> None:
        # A pull that does not wait tells at once whether Pub/Sub is there.
        delivery = self.subscription.pull(wait=self.ever_pulled and "pull" not in self.problems)
        self.ever_pulled = True
        if delivery.messages:
            with self._changed:
                self._waiting.append(delivery)
                self._changed.notify_all()

    def _keep_appending(self) -> None:
        try:
            while deliveries := self._take_waiting():
                messages = [message for delivery in deliveries for message in delivery.messages]
                ack_ids = [ack_id for delivery in deliveries for ack_id in delivery.ack_ids]
                for start in range(0, len(messages), self._batch_size):
                    batch = slice(start, start + self._batch_size)
                    on_commit = partial(self._committed.put, ack_ids[batch])
                    if not self._insist("append", partial(self._append, messages[batch], on_commit), Outage):
                        return
        finally:
            self._committed.put(None)

    def _take_waiting(self) -> list[Delivery]:
        """As many whole deliveries as fit a batch, or one that does not. None means that no more will come."""
        with self._changed:
            self._appending = []
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._waiting or self._pulls_over)
            self._gather()
            room = self._batch_size
            while self._waiting and (not self._appending or len(self._waiting[0].messages) <= room):
                self._appending.append(self._waiting.popleft())
                room -= len(self._appending[-1].messages)
            self._changed.notify_all()
            return self._appending

    def _gather(self) -> None:
        """A backlog drains sooner in large batches, so let its pulls add up while they follow closely on each other."""
        ends = time.monotonic() + _GATHER_SECONDS
        while self._waiting and self._waiting[-1].age > _BEHIND_SECONDS and self._has_room():
            left = min(ends, self._waiting[-1].pulled_at + _NEXT_PULL_SECONDS) - time.monotonic()
            if left <= 0 or self._stopping.is_set():
                return
            self._changed.wait(left)

    def _keep_settling(self) -> None:
        renew_at = 0.0
        while True:
            if time.monotonic() >= renew_at:
                self._try(self._renew_leases)
                renew_at = time.monotonic() + _RENEW_SECONDS
            try:
                ack_ids = self._committed.get(timeout=max(0, renew_at - time.monotonic()))
            except Empty:
                continue
            if ack_ids is None:
                return
            self._try(partial(self.subscription.acknowledge, ack_ids))

    def _renew_leases(self) -> None:
        now = time.monotonic()
        due = [each for each in self._held() if _RENEW_SECONDS < now - each.pulled_at < _GIVE_WAY_SECONDS]
        self.subscription.extend([ack_id for delivery in due for ack_id in delivery.ack_ids], _LEASE_SECONDS)

    def _held(self) -> list[Delivery]:
        with self._changed:
            return [*self._appending, *self._waiting]

    def _try(self, settle: Callable[[], None]) -> None:
        try:
            settle()
        except Problem as problem:
            log.warning("%s; the messages will come again and be dropped as duplicates", problem)

    def _insist(self, step: str, work: Callable[[], object], passing: type[Problem]) -> bool:
        """Repeat `work` until it succeeds. False means that the relay was stopped first."""
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                work()
            except passing as problem:
                if type(self.problems.get(step)) is not type(problem):
                    log.warning("%s; trying again until it works", problem)
                self.problems[step] = problem
                if self._stopping.wait(pause):
                    return False
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                if self.problems.pop(step, None):
                    log.info("%s: can %s again", self.subscription.path, step)
                return True
