"""Running a live projector. It reads the journal at its own pace, so nothing ever waits for it."""

import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from time import monotonic
from typing import Any

import msgspec

from models.errors import Invalid
from models.events.corrections import as_merged
from models.events.envelope import EPOCH, Event, by_type_name
from models.events.message import Entry
from models.projection.live import Live, Summary
from tasks.db import clock
from tasks.db.errors import Outage
from tasks.journal import entries
from tasks.journal.append_signal import Tail
from tasks.journal.segments import DAMAGED
from tasks.runtime.service import Service

log = logging.getLogger(__name__)

SUMMARY_LOOKS_BACK = 20_000  # Positions, at most.
_WINDOW = 2000  # Positions per read.
_REPORT_SECONDS = 1.0
_LOG_SECONDS = 30


class Update(msgspec.Struct, array_like=True, gc=False):
    """What a fold returned, as JSON, and the event that it was given. A summary's report has no event."""

    position: int
    ordering_key: str | None
    event_type: str | None
    value: msgspec.Raw
    named_key: str | None = None  # The key that the event was sent with.


class Runner:
    """Starts after `position`, or with None at the head. A fold that raises costs only that event."""

    def __init__(self, service: Service, live: Live[Any], position: int | None) -> None:
        self._service = service
        self._live = live
        self._state = live.state()
        self._types = None if Event in live.folds else list(by_type_name(live.folds))
        self._report_at = self._log_at = 0.0
        self._started_at = self._head = 0
        self.position = position
        self.failures = 0

    def follow(self) -> Iterator[list[Update]]:
        """Yields the updates of each step, and never ends."""
        with closing(Tail(self._service.heartbeats.broker)) as tail:
            while True:
                behind = False
                with suppress(Outage):
                    yield self.step()
                    behind = self.position != self._head
                if not behind:
                    tail.wait(self._report_at - monotonic()) if self._report_at > monotonic() else tail.wait()

    def step(self) -> list[Update]:
        database, summary = self._service.database, self._live if isinstance(self._live, Summary) else None
        self._head, now = entries.head(database), clock.now(database)
        if self.position is None or self.position > self._head:
            self._started_at = self._head
            self.position = max(self._head - SUMMARY_LOOKS_BACK, 0) if summary else self._head
        since = now - summary.window if summary else EPOCH
        end = min(self._head, self.position + _WINDOW)
        received, through = entries.received_since(database, self._types, self.position, end, since)
        updates = [update for entry, received_at in received for update in self._fold(entry, received_at)]
        self.position = through
        return updates + self._report(summary, through, now) if summary else updates

    def _fold(self, entry: Entry, received_at: datetime) -> list[Update]:
        position, key, event_type = entry.position, entry.ordering_key, entry.event_type
        try:
            if event_type == DAMAGED:
                raise Invalid(entry.text)
            event = self._service.registry.parser.codec.decode(event_type, entry.text)
            event = as_merged(event, key)
            values = self._live.apply(event, self._state, received_at)
            named = self._service.registry.parser.named_key(event_type, entry.text) if values else None
            return [Update(position, key, event_type, _json(value), named or key) for value in values]
        except Exception:
            self.failures += 1
            if monotonic() >= self._log_at:
                self._log_at = monotonic() + _LOG_SECONDS
                log.exception("%s skips position %d; %d so far", self._live.name, position, self.failures)
            return []

    def _report(self, summary: Summary[Any], position: int, now: datetime) -> list[Update]:
        if position < self._started_at or monotonic() < self._report_at:
            return []
        self._report_at = monotonic() + _REPORT_SECONDS
        return [Update(position, None, None, _json(summary.report(self._state, now)))]


def _json(value: Any) -> msgspec.Raw:
    """Encoded at once, because the value may be part of the state, which the next fold changes."""
    return msgspec.Raw(msgspec.json.encode(value))
