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

LOOKS_BACK = 20_000  # The most positions that are read to build a state, when a summary starts or a state is rebuilt.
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


class LiveRunner:
    """Follows the journal after `position`, or from the head if that is None. An event whose fold raises is skipped."""

    def __init__(self, service: Service, live: Live[Any], position: int | None) -> None:
        self._service = service
        self._live = live
        self._state = live.state()
        self._types = None if Event in live.folds else list(by_type_name(live.folds))
        self._report_at = self._log_at = 0.0
        self._started_at = self._head = 0
        self._first = position or 0  # The state is of events after this position.
        self._sent_through = 0  # Updates up to this position were sent before the state was rebuilt.
        self._merged_into: dict[str, str] = {}  # Maps each merged key to the key under which the state has its events.
        self._rewrites: int | None = None  # The journal's count of rewrites when those merges were last checked.
        self.position = position
        self.failures = 0
        self.erasures: int | None = None  # The number of erasures that the state reflects.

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
        """Whether a merge in the state was voided. Call this after reading events, so that no unmerge is missed."""
        if not self._merged_into or (rewrites := originals.rewrites(self._service.database)) == self._rewrites:
            return False
        now = aliases.of_keys(self._service.database, {*self._merged_into, *self._merged_into.values()})
        self._rewrites = rewrites
        return any(now.resolved(named) != now.resolved(key) for named, key in self._merged_into.items())

    def _start_again(self, position: int) -> None:
        """After an erasure or an unmerge, rebuild the state from the latest events as they are now stored."""
        self._merged_into.clear()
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
            if named != key and self._merged_into.get(named) != key:
                self._merged_into[named], self._rewrites = key, None
            return [Update(position, key, event_type, _json(value), named) for value in values]
        except Exception as error:
            if position <= self._sent_through:  # It was counted before the state was rebuilt.
                return []
            self.failures += 1
            if monotonic() >= self._log_at:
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
        except Exception as error:  # This ends the process, and the server starts another.
            raise Problem(f"the report of {summary.name} failed: {_without_its_text(error)}") from None


def _json(value: Any) -> msgspec.Raw:
    """Encode at once, because the value may be part of the state, which the next fold changes."""
    return msgspec.Raw(msgspec.json.encode(value))


def _without_its_text(error: Exception) -> str:
    """The error's class and place. Its text may name a user, and an erasure cannot reach the logs."""
    place = extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {place.name} ({place.filename}, line {place.lineno})"
