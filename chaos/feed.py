"""An app that sends simulated learners' events at a steady rate, for as long as the run lasts.

It publishes four in five events. It records the rest in the inbox, after rolling back an event that must never arrive.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from datetime import date, timedelta
from functools import partial
from itertools import count, islice
from time import monotonic, sleep
from typing import Any

import msgspec
import psycopg2

from chaos.corrections import with_corrections
from chaos.rig import Rig
from models.events.message import Message
from projections_client import record
from tasks.db.errors import translated
from tasks.journal import lookup
from tasks.pubsub.client import PubSub
from tasks.pubsub.publishing import publish
from workers.local.simulation import simulate

USERS, DAYS_A_TERM = 200, 20
_TICK_SECONDS = 0.1
_REPEATED = 2000
_RECORDED_EVERY = 5  # Events.


class Feed:
    def __init__(self, rig: Rig, seed: int, rate: float) -> None:
        self.file = rig.folder / "events.jsonl"  # Every event sent, for the fault-free reference run.
        self.events = 0  # The number of distinct events sent.
        self._rig = rig
        self._source = with_corrections(_terms(seed), seed)
        self._per_tick = max(1, round(rate * _TICK_SECONDS))
        self._seen: set[int] = set()
        self._unconfirmed: list[str] = []
        self._recent: deque[Message] = deque(maxlen=_REPEATED)
        self._repeat = False
        self._enough: int | None = None
        self._job = rig.in_background(self._run)

    def repeat_recent(self) -> None:
        self._repeat = True

    def take_sent(self) -> list[str]:
        """The ids of the events sent since the last call, including those that are still on their way to Pub/Sub."""
        sent = self._unconfirmed[:]
        del self._unconfirmed[: len(sent)]
        return sent

    def missing(self, ids: list[str]) -> list[str]:
        return list(set(ids).difference(one.event_id for one in lookup.identities_of(self._rig.service.database, ids)))

    def finish(self, at_least: int) -> None:
        self._enough = at_least
        self._job.result()

    def _run(self) -> None:
        due = monotonic()
        with PubSub(self._rig.service.settings) as client, self.file.open("wb") as file:
            while not self._rig.over and (self._enough is None or self.events < self._enough):
                messages = self._next()
                file.writelines(message.data + b"\n" for message in messages)
                self._recent += messages
                if self._repeat:
                    self._repeat, messages = False, [*messages, *self._recent]
                self._rig.insist(partial(self._record, messages[::_RECORDED_EVERY]))
                del messages[::_RECORDED_EVERY]
                self._rig.insist(partial(publish, client, self._rig.service.registry.parser, messages))
                due += _TICK_SECONDS
                sleep(max(0, due - monotonic()))

    def _record(self, messages: list[Message]) -> None:
        events = [msgspec.json.decode(message.data) for message in messages]
        try:
            with closing(psycopg2.connect(self._rig.postgres.url)) as app:
                record(app, events[0] | {"event_id": "rolled back"})
                app.rollback()
                for event in events:
                    record(app, event)
                app.commit()
        except psycopg2.Error as error:
            raise translated(error) from None

    def _next(self) -> list[Message]:
        events = list(islice(self._source, self._per_tick))
        ids = [event["event_id"] for event in events]
        self._unconfirmed.extend(ids)
        self._seen.update(map(hash, ids))
        self.events = len(self._seen)
        return [Message(msgspec.json.encode(event)) for event in events]


def _terms(seed: int) -> Iterator[dict[str, Any]]:
    """Simulate the same learners over one period after another, so that their rows go on changing."""
    for term in count():
        yield from simulate(USERS, DAYS_A_TERM, seed, date(2001, 1, 1) + timedelta(days=term * DAYS_A_TERM))
