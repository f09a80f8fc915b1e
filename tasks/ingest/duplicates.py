"""Telling new events from duplicates and conflicts of stored ones. The caller holds the append lock."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from models.errors import Invalid
from models.events.corrections import Merged
from models.events.notices import SHARED_ID
from models.events.parsed import Parsed
from models.events.parsing import Parser
from models.events.sameness import Arrivals, Sorted, duplicates_of
from models.events.sources import source_of
from tasks.db import formats
from tasks.db.database import Transaction
from tasks.journal import aliases, lookup, originals
from tasks.journal.stored_text import Whole

_ELSEWHERE = 3  # How many events of other keys are compared with one that has their id.


def sort_out(tx: Transaction, parser: Parser, valid: list[Parsed]) -> Sorted:
    """The new events keep their order."""
    ids = lookup.known_ids(tx, {parsed.event.event_id for parsed in valid})
    known = [parsed for parsed in valid if parsed.event.event_id in ids] if ids else []
    same, other = _against_the_stored(tx, parser, known) if known else (set(), set())
    repeats = same | other
    found = Arrivals(parser.codec).sort_out([one for one in valid if id(one) not in repeats] if repeats else valid)
    for parsed in known:
        if id(parsed) in repeats:
            (found.duplicates if id(parsed) in same else found.conflicts).append((parsed, None))
        else:
            parsed.notices += (SHARED_ID,)
    if any(SHARED_ID in parsed.notices for parsed in found.new if parsed.notices):
        formats.require(tx, "two events have the same event_id")
    return found


def _against_the_stored(tx: Transaction, parser: Parser, events: list[Parsed]) -> tuple[set[int], set[int]]:
    """The `id` of each duplicate, and of each event that has the key, id and source of a stored one."""
    same, other, places = set[int](), set[int](), _places(tx, events)
    for stored in lookup.under_keys(tx, places):
        alike = [one for one in places[stored.ordering_key, stored.event_id] if id(one) not in same]
        same.update(map(id, duplicates_of(parser.codec, stored.event_type, stored.text, alike)))
        if alike := [one for one in alike if id(one) not in same]:
            same.update(map(id, _duplicates_as_read_today(parser, stored, alike)))
            other.update(map(id, _with_the_identity_of(parser, stored, alike)))
    left = defaultdict(list)
    for parsed in (one for one in events if id(one) not in same):
        left[parsed.event.event_id, parsed.message.data].append(parsed)
    # The same message may lie under another key, if it was read with other classes, readers or settings.
    for stored in lookup.with_ids(tx, {event_id for event_id, _ in left}, _ELSEWHERE):
        if alike := left.get((stored.event_id, originals.of(stored).message.data), []):
            same.update(map(id, _duplicates_as_read_today(parser, stored, alike)))
    return same, other


def _places(tx: Transaction, events: list[Parsed]) -> dict[tuple[str, str], list[Parsed]]:
    """Where an event with the identity of each would lie: a merge under its own key, and any other under its owner."""
    merged = [one.ordering_key for one in events if isinstance(one.event, Merged)]
    known, places = aliases.of_keys(tx, merged) if merged else None, defaultdict(list)
    for parsed in events:
        for key in {parsed.named_key, known.resolved(parsed.ordering_key) if known else parsed.ordering_key}:
            places[key, parsed.event.event_id].append(parsed)
    return places


def _duplicates_as_read_today(parser: Parser, stored: Whole, events: Iterable[Parsed]) -> Iterator[Parsed]:
    """The stored event may have been read with other readers or settings, and a redelivery is no conflict."""
    with suppress(Invalid):
        today = parser.parse(originals.of(stored).message)
        yield from duplicates_of(parser.codec, today.event_type, today.text, events)


def _with_the_identity_of(parser: Parser, stored: Whole, events: Iterable[Parsed]) -> Iterator[Parsed]:
    key, source = parser.named_key(stored.event_type, stored.text), source_of(originals.of(stored).message)
    return (one for one in events if key in (None, one.named_key) and source_of(one.message) == source)
