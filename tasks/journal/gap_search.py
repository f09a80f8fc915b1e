"""Filling in `next_position`, the event after a gap, where a repair or an older release stored the gap without it."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from time import monotonic

from models.errors import Invalid
from tasks.db import arrays
from tasks.journal import browsing, entries, gaps, lookup
from tasks.runtime.service import Service

_SEARCHED = 20_000  # Positions. No append is larger.
_AT_ONCE = 500
_UNSEARCHED = """
    SELECT aggregate_id, missing_to, noticed_at FROM projection_engine.gaps
    WHERE noticed_at = (SELECT max(noticed_at) FROM projection_engine.gaps WHERE next_position IS NULL)
      AND next_position IS NULL
"""
_STORE = """
    UPDATE projection_engine.gaps SET next_position = position
    FROM unnest(%s::text[], %s::int[], %s::bigint[]) found (id, version, position), LATERAL (
        SELECT ctid FROM projection_engine.gaps WHERE (aggregate_id, missing_to) = (id, version) FOR UPDATE SKIP LOCKED
    ) free WHERE gaps.ctid = free.ctid
"""


def find_next_events(service: Service) -> None:
    """Search once for each gap, among the events that arrived just before the gap was noticed."""
    ends = monotonic() + service.timing.link_search
    while unsearched := service.database.rows(_UNSEARCHED):
        wanted, found = {(name, last) for name, last, _ in unsearched}, dict[gaps.Version, int]()
        for (name, version), position in _versions_before(service, unsearched[0][2]):
            if (name, version - 1) in wanted:
                found[name, version - 1] = position
                if len(found) == len(wanted):
                    break
        stored = service.database.run(_STORE, arrays.columns((*gap, found.get(gap, 0)) for gap in wanted))
        if not stored.rowcount or monotonic() >= ends:
            return


def _versions_before(service: Service, time: datetime) -> Iterator[tuple[gaps.Version, int]]:
    """The versions that arrived before a time, with their positions, going backwards.

    Times of arrival are only roughly in order, so the search starts a little after that time.
    """
    database, head = service.database, entries.head(service.database)
    end = bisect_right(range(1, head + 1), time, key=lambda at: lookup.received_by(database, at) or time) + _AT_ONCE
    for last in range(end, max(end - _SEARCHED, 0), -_AT_ONCE):
        for one in browsing.at(database, range(max(last - _AT_ONCE, 0) + 1, last + 1), lambda *_: None):
            with suppress(Invalid):
                if version := gaps.version_of(service.registry.parser.codec.decode(one.event_type, one.text)):
                    yield version, one.position
