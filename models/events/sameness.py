"""Deciding whether an event with a known `event_id` is a duplicate, a conflict or a different event."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from datetime import datetime
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Any, cast

from msgspec import Struct, inspect, msgpack, to_builtins
from msgspec.structs import astuple, fields, replace

from models.events.codec import Codec
from models.events.corrections import as_merged
from models.events.devices import SentAs, can_repeat
from models.events.documents import content_in
from models.events.envelope import Event
from models.events.message import Entry
from models.events.names import folded
from models.events.notices import SHARED_ID
from models.events.parsed import Parsed
from models.events.personal import personal_fields
from models.events.redaction import as_compared, redacted_from
from models.events.shapes import known_names_of
from models.events.sources import source_of

_PLAIN = frozenset({str, int, float, datetime, type(None)})
# A tie must not depend on how a message was written, so decimals are compared as floats first, and only then as text.
_TIE_BREAKERS = (
    msgpack.Encoder(order="deterministic", decimal_format="number").encode,
    msgpack.Encoder(order="deterministic").encode,
)

Repeat = tuple[Parsed, Parsed | None]  # A repeat and its original, which is None if it is already in the journal.


@dataclass
class SortedArrivals:
    new: list[Parsed] = field(default_factory=list)
    duplicates: list[Repeat] = field(default_factory=list)
    conflicts: list[Repeat] = field(default_factory=list)


class Arrivals:
    """Finds duplicates and conflicts among arriving events in memory, without the journal."""

    def __init__(self) -> None:
        self._first: dict[str, Parsed] = {}  # By id. Nearly every event is only here.
        self._repeated: set[str] = set()  # The ids whose events are also in the two indexes below.
        self._by_content: dict[Hashable, Parsed] = {}
        self._by_identity = defaultdict[Hashable, list[Parsed]](list)

    def sort_out(self, events: Iterable[Parsed]) -> SortedArrivals:
        found = SortedArrivals()
        for parsed in events:
            if (first := self._first.setdefault(parsed.event.event_id, parsed)) is parsed:
                found.new.append(parsed)
            elif first.text == parsed.text and first.sent_as == parsed.sent_as:
                found.duplicates.append((parsed, first))
            else:
                self._sort_out_repeat(parsed, first, found)
        return found

    def _sort_out_repeat(self, parsed: Parsed, first: Parsed, found: SortedArrivals) -> None:
        if first.event.event_id not in self._repeated:
            self._repeated.add(first.event.event_id)
            self._by_content[content_of(first)], self._by_identity[identity_of(first)] = first, [first]
        namesakes = self._by_identity[identity_of(parsed)]
        if same := self._by_content.get(content := content_of(parsed)):
            found.duplicates.append((parsed, same))
        elif earlier := [one for one in namesakes if can_repeat(one.sent_as, parsed.sent_as)]:
            found.conflicts.append((parsed, earlier[0]))
        else:
            namesakes.append(parsed)
            self._by_content[content] = parsed
            parsed.notices += (SHARED_ID,)
            found.new.append(parsed)


def identity_of(parsed: Parsed) -> tuple[str, str, str | None]:
    return *parsed.identity, source_of(parsed.message)


def content_of(parsed: Parsed) -> Hashable:
    """A value that is equal for duplicates: a declared type's declared fields, or any other type's whole JSON."""
    return parsed.sent_as.is_device_correction, _content(parsed.event_type, parsed.text, parsed.event)


def stored_content(codec: Codec, sent_as: SentAs, text: str) -> Hashable:
    """`content_of` for a stored event, or None if the event cannot be decoded."""
    with suppress(ValueError):
        return sent_as.is_device_correction, _content(sent_as.event_type, text, codec.decode(sent_as.event_type, text))
    return None


def without_duplicates(
    codec: Codec, entries: Iterable[Entry], keys: Container[str], *, break_ties: bool = False
) -> Iterator[Entry]:
    """Drop events of `keys` that a merge or an amendment has made equal to an earlier event.

    With `break_ties`, events with the same id and time are ordered by content instead of arrival. Entries must be
    grouped by key. An entry that cannot be decoded is kept, so that its fold reports the cause.
    """
    for key, own in groupby(entries, attrgetter("ordering_key")):
        if key not in keys:
            yield from own
            continue
        kept, by_stamp = dict[int, Entry](), defaultdict[str, list[int]](list)
        for at, entry in enumerate(own):
            kept[at] = entry
            with suppress(Exception):
                by_stamp[codec.decode(entry.event_type, entry.text).time_stamp].append(at)
        for tied in (places for places in by_stamp.values() if len(places) > 1):
            with suppress(Exception):
                _settle(codec, kept, tied, break_ties)
        yield from kept.values()


def _settle(codec: Codec, kept: dict[int, Entry], tied: list[int], break_ties: bool) -> None:
    """Deduplicate events with the same id and time, in place.

    Events that differ only in personal or redacted fields are equal. The most redacted copy wins, and then the one with
    the greatest personal values, so that arrival order makes no difference.
    """
    firsts, ranks, redacted = dict[Hashable, tuple[int, Event]](), dict[Hashable, Any](), defaultdict(set)
    for entry in map(kept.__getitem__, tied):
        redacted[entry.event_type].update(redacted_from(entry.event_type, entry.text))
    for at in tied:
        event_type, text, key = (entry := kept[at]).event_type, entry.text, entry.ordering_key
        event = compared = as_merged(codec.decode(event_type, text), key)
        if names := redacted[event_type]:
            compared = as_merged(codec.decode(event_type, text := as_compared(codec, event_type, text, names)), key)
        content, rank = (
            _content(event_type, text, compared),
            (len(redacted_from(event_type, entry.text)), _personal(event)),
        )
        if (first := firsts.setdefault(content, (at, event))[0]) != at:
            del kept[at]
        if rank > ranks.setdefault(content, rank):
            firsts[content], ranks[content], kept[first] = (first, event), rank, replace(kept[first], text=entry.text)
    if break_ties:
        ordered = sorted(firsts.values(), key=lambda one: [encode(one[1]) for encode in _TIE_BREAKERS])
        kept |= {place: kept[at] for (place, _), (at, _) in zip(firsts.values(), ordered, strict=True)}


def _personal(event: Event) -> list[tuple[bool, bytes]]:
    values = (getattr(event, name) for name in personal_fields(type(event)))
    return [(one is not None, _TIE_BREAKERS[-1](one)) for one in values]


def _content(event_type: str, text: str, event: Event) -> Hashable:
    if type(event) is Event:
        return event_type, event.occurred_at, _frozen(content_in(text))
    values = zip(astuple(event), _known_names(type(event)), strict=True)
    return type(event), *(
        folded(one) if names and one and folded(one) in names else _frozen(one)
        for one, names in values
        if names is not None
    )


def _frozen(value: Any) -> Hashable:
    if type(value) in _PLAIN:
        return cast(Hashable, value)
    match value:
        case Struct():
            return type(value), *map(_frozen, astuple(value))
        case dict():
            return frozenset((name, _frozen(one)) for name, one in value.items())
        case list() | tuple():
            return type(value), *map(_frozen, value)
        case set():
            return frozenset(value)
    return value if isinstance(value, Hashable) and not is_dataclass(value) else _frozen(to_builtins(value))


@cache
def _known_names(event_class: type[Event]) -> list[set[str] | None]:
    """Each field's folded `known_names`, or None for a personal field, which is not part of the content."""
    return [
        None
        if one.name in personal_fields(event_class)
        else set(map(folded, known_names_of(inspect.type_info(one.type))))
        for one in fields(event_class)
    ]
