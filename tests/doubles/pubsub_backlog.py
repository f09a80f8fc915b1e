"""The delivery rules of one Pub/Sub subscription, for the double. The caller holds a lock and tells the time."""

from array import array
from collections import defaultdict, deque

MAX_PULL_MESSAGES = 1000
MAX_PULL_BYTES = 10_000_000


class Backlog:
    """Messages are known by their index. With ordering on, a key has at most one batch out at a time."""

    def __init__(self, config):
        self.config = config
        self.messages = []  # Serialized; None once acked, unless acked messages are kept.
        self.keys = []
        self.published = array("d")
        self.acked = self.redelivered = self.nacked = 0
        self._forget_deliveries()

    def _forget_deliveries(self):
        self.waiting = defaultdict(deque)  # Key -> its messages that are not out. "" is unordered and never blocks.
        self.ready = {}  # The keys that may be delivered, in turn.
        self.leases = {}  # Message -> when its ack deadline passes.
        self.batches = {}  # Key -> its batch that is out.
        self.unacked_in_batch = {}

    @property
    def unacked(self):
        return len(self.leases) + sum(map(len, self.waiting.values()))

    def add(self, messages, key, published):
        key = key if self.config.enable_message_ordering else ""
        self.waiting[key].extend(range(len(self.messages), len(self.messages) + len(messages)))
        self.messages += messages
        self.keys += [key] * len(messages)
        self.published.extend([published] * len(messages))
        if key not in self.batches:
            self.ready[key] = None

    def take(self, limit, deadline):
        taken, limit, room = [], min(limit, MAX_PULL_MESSAGES), MAX_PULL_BYTES
        while self.ready and len(taken) < limit:
            key = next(iter(self.ready))
            waiting, batch = self.waiting[key], []
            for _ in range(min(len(waiting), limit - len(taken))):
                room -= len(self.messages[waiting[0]])
                if room < 0:
                    break
                batch.append(waiting.popleft())
            if not batch:
                break
            taken += batch
            del self.ready[key]
            if key:
                self.batches[key], self.unacked_in_batch[key] = batch, len(batch)
            elif waiting:
                self.ready[key] = None
            if not waiting:
                del self.waiting[key]
        self.leases.update(dict.fromkeys(taken, deadline))
        return taken

    def acknowledge(self, indexes):
        for index in indexes:
            if self.leases.pop(index, None) is None:
                continue  # Too late: it is waiting to be delivered again.
            self.acked += 1
            if key := self.keys[index]:
                self.unacked_in_batch[key] -= 1
                if not self.unacked_in_batch[key]:
                    self._release(self._end_batch(key))
            else:
                self._release([index])

    def extend(self, indexes, deadline):
        self.leases.update((index, deadline) for index in indexes if index in self.leases)

    def expire(self, now):
        """On an ordered key, the later messages of the batch come again too, even those that were acked."""
        for index in [index for index, deadline in self.leases.items() if deadline <= now]:
            if index not in self.leases:
                continue
            key, again = self.keys[index], [index]
            if key:
                batch = self._end_batch(key)
                again = batch[next(at for at, each in enumerate(batch) if each in self.leases) :]
            for each in again:
                self.leases.pop(each, None)
            self.waiting[key].extendleft(reversed(again))
            self.ready[key] = None
            self.redelivered += len(again)

    def seek(self, time):
        """What was published before `time` counts as acked; whatever is kept from then on, as not."""
        self._forget_deliveries()
        for index, message in enumerate(self.messages):
            if message is not None and self.published[index] >= time:
                self.waiting[self.keys[index]].append(index)
        self.ready = dict.fromkeys(self.waiting)

    def _end_batch(self, key):
        del self.unacked_in_batch[key]
        if key in self.waiting:
            self.ready[key] = None
        return self.batches.pop(key)

    def _release(self, indexes):
        if not self.config.retain_acked_messages:
            for index in indexes:
                self.messages[index] = None
