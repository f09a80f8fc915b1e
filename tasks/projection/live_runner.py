"""Running a live projector. It reads the journal at its own pace, so nothing ever waits for it."""

import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from time import monotonic
from typing import Any

import msgspec

from models.event import EPOCH, Event
from models.live import Live
from models.summary import Summary
from tasks import entries
from tasks.errors import Outage
from tasks.service import Service
from tasks.tail import Tail

log = logging.getLogger(__name__)

SUMMARY_LOOKS_BACK = 20_000  # Positions, at most.
_WINDOW = 2000  # Positions per read.
_REPORT_SECONDS = 1.0
_LOG_SECONDS = 30

# An event past the byte limit comes back without its text, which marks the end of the page.
_WINDOW_OF_EVENTS = f"""
    SELECT position, ordering_key, event_type, received_at,
           CASE WHEN sum(octet_length(data)) OVER (ORDER BY position ROWS UNBOUNDED PRECEDING) <= {entries.PAGE_BYTES}
                THEN convert_from(data, 'UTF8') END
    FROM projection_engine.journal
    WHERE position > %(after)s AND position <= %(through)s AND received_at >= %(since)s
      AND (%(types)s::text[] IS NULL OR event_type = ANY(%(types)s::text[]))
    ORDER BY position
"""


class Update(msgspec.Struct, array_like=True, gc=False):
    """What a fold returned, as JSON, and the event that it was given. A summary's report has no event."""

    position: int
    ordering_key: str | None
    event_type: str | None
    value: msgspec.Raw


class Runner:
    """Starts after `position`, or with None at the head. A fold that raises costs only that event."""

    def __init__(self, service: Service, live: Live[Any], position: int | None) -> None:
        self._service = service
        self._live = live
        self._state = live.state()
        self._types = None if Event in live.folds else [event_class.__name__ for event_class in live.folds]
        self._report_at = self._log_at = 0.0
        self._started_at = self._head = 0
        self.position = position
        self.failures = 0

    def follow(self) -> Iterator[list[Update]]:
        """For ever: the updates of each step."""
        with closing(Tail(self._service.presence.broker)) as tail:
            while True:
                behind = False
                with suppress(Outage):
                    yield self.step()
                    behind = self.position != self._head
                if not behind:
                    tail.wait(self._report_at - monotonic()) if self._report_at > monotonic() else tail.wait()

    def step(self) -> list[Update]:
        database, summary = self._service.database, self._live if isinstance(self._live, Summary) else None
        self._head = entries.head(database)
        if self.position is None or self.position > self._head:
            self._started_at = self._head
            self.position = max(self._head - SUMMARY_LOOKS_BACK, 0) if summary else self._head
        through, updates = min(self._head, self.position + _WINDOW), list[Update]()
        since = datetime.now(UTC) - summary.window if summary else EPOCH
        asked = {"after": self.position, "through": through, "types": self._types, "since": since}
        for position, *entry in database.rows(_WINDOW_OF_EVENTS, asked) if through > self.position else ():
            if entry[-1] is None:
                through = position - 1
                break
            updates += self._fold(position, *entry)
        self.position = through
        return updates + self._report(summary, through) if summary else updates

    def _fold(self, position: int, key: str, event_type: str, received_at: datetime, text: str) -> list[Update]:
        try:
            event = self._service.registry.parser.decode(event_type, text)
            values = self._live.apply(event, self._state, received_at)
            return values and [Update(position, key, event_type, _json(value)) for value in values]
        except Exception:
            self.failures += 1
            if monotonic() >= self._log_at:
                self._log_at = monotonic() + _LOG_SECONDS
                log.exception("%s skips position %d; %d so far", self._live.name, position, self.failures)
            return []

    def _report(self, summary: Summary[Any], position: int) -> list[Update]:
        if position < self._started_at or monotonic() < self._report_at:
            return []
        self._report_at = monotonic() + _REPORT_SECONDS
        return [Update(position, None, None, _json(summary.report(self._state, datetime.now(UTC))))]


def _json(value: Any) -> msgspec.Raw:
    """At once, because the value may be part of the state, which the next fold changes."""
    return msgspec.Raw(msgspec.json.encode(value))
