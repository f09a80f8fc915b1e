"""Running a live projector. It reads the journal at its own pace, so nothing ever waits for it."""

import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from time import monotonic
from traceback import extract_tb
from typing import Any

import msgspec

from models.errors import Invalid
from models.events.corrections import as_merged
from models.events.envelope import EPOCH, Event, by_type_name
from models.events.message import Entry
from models.projection.live import Live, Summary
from tasks.db.errors import Outage, Problem
from tasks.journal import aliases, entries, originals, tombstones
from tasks.journal.append_signal import Tail
from tasks.journal.segments import DAMAGED
from tasks.runtime.service import Service

log = logging.getLogger(__name__)

LOOKS_BACK = 20_000  # The most positions from which a state is made, at a summary's start or when it is made again.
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
        self._first = position or 0  # The state is of events after this position.
        self._sent_through = 0  # The updates up to here were given before the state was made again.
        self._borrowed: dict[str, str] = {}  # For each merged key, the one under which the state has its events.
        self._rewrites: int | None = None  # When those were last checked.
        self.position = position
        self.failures = 0
        self.erasures: int | None = None  # How many the state takes into account.

    def follow(self) -> Iterator[list[Update]]:
        """Yields the updates of each step, and never ends."""
        with closing(Tail(self._service.broker)) as tail:
            while True:
                behind = False
                with suppress(Outage):
                    yield self.step()
                    behind = self.position != self._head
                if not behind:
                    tail.wait(self._report_at - monotonic()) if self._report_at > monotonic() else tail.wait()

    def step(self) -> list[Update]:
        database, summary = self._service.database, self._live if isinstance(self._live, Summary) else None
        erasures, self._head, now = tombstones.erasures(database), entries.head(database), self._service.now()
        if self.position is None or self.position > self._head:
            self._started_at, self._sent_through = self._head, 0
            self._first = self.position = max(self._head - LOOKS_BACK, 0) if summary else self._head
        if self.erasures not in (None, erasures):
            self._start_again(self.position)
        self.erasures = erasures
        since = now - summary.window if summary else EPOCH
        end = min(self._head, self.position + _WINDOW)
        received, through = entries.received_since(database, self._types, self.position, end, since)
        if self._has_voided_merge():
            self._start_again(self.position)
            return []
        updates = [update for entry, received_at in received for update in self._fold(entry, received_at)]
        updates = [one for one in updates if one.position > self._sent_through]
        self.position = through
        return updates + self._report(summary, through, now) if summary else updates

    def _has_voided_merge(self) -> bool:
        """Whether the state mixes two people. It is asked after the events are read, so none of them escapes it."""
        if not self._borrowed or (rewrites := originals.rewrites(self._service.database)) == self._rewrites:
            return False
        now = aliases.of_keys(self._service.database, {*self._borrowed, *self._borrowed.values()})
        self._rewrites = rewrites
        return any(now.resolved(named) != now.resolved(key) for named, key in self._borrowed.items())

    def _start_again(self, position: int) -> None:
        """After an erasure or an unmerge, the state is made again from the latest of the events as they are now."""
        self._borrowed.clear()
        self._state, self._report_at = self._live.state(), 0
        self._started_at = self._sent_through = max(position, self._sent_through)
        self.position = max(self._first, self._sent_through - LOOKS_BACK)

    def _fold(self, entry: Entry, received_at: datetime) -> list[Update]:
        position, key, event_type = entry.position, entry.ordering_key, entry.event_type
        try:
            if event_type == DAMAGED:
                raise Invalid(entry.text)
            event = self._service.registry.parser.codec.decode(event_type, entry.text)
            values = self._live.apply(merged := as_merged(event, key), self._state, received_at)
            if not values and merged is event:
                return []
            named = self._service.registry.parser.named_key(event_type, entry.text) or key
            if named != key and self._borrowed.get(named) != key:
                self._borrowed[named], self._rewrites = key, None
            return [Update(position, key, event_type, _json(value), named) for value in values]
        except Exception as error:
            self.failures += position > self._sent_through
            if position > self._sent_through and monotonic() >= self._log_at:
                self._log_at = monotonic() + _LOG_SECONDS
                cause = str(error) if isinstance(error, Invalid) else _without_its_text(error)
                log.error("%s skips position %d; %d so far: %s", self._live.name, position, self.failures, cause)
            return []

    def _report(self, summary: Summary[Any], position: int, now: datetime) -> list[Update]:
        if position < self._started_at or monotonic() < self._report_at:
            return []
        self._report_at = monotonic() + _REPORT_SECONDS
        try:
            return [Update(position, None, None, _json(summary.report(self._state, now)))]
        except Exception as error:  # It ends the process, and the server starts another.
            raise Problem(f"the report of {summary.name} failed: {_without_its_text(error)}") from None


def _json(value: Any) -> msgspec.Raw:
    """Encoded at once, because the value may be part of the state, which the next fold changes."""
    return msgspec.Raw(msgspec.json.encode(value))


def _without_its_text(error: Exception) -> str:
    """The text may name the user, and no erasure reaches a log."""
    place = extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {place.name} ({place.filename}, line {place.lineno})"
