"""What an event is that comes with a known `event_id`: a duplicate, a conflict, or another event."""

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from msgspec import inspect
from msgspec.structs import astuple

from models.errors import Invalid
from models.events.codec import Codec
from models.events.corrections import as_merged
from models.events.documents import same_content
from models.events.envelope import Event
from models.events.message import Entry
from models.events.names import folded
from models.events.notices import SHARED_ID
from models.events.parsed import Parsed
from models.events.shapes import known_names_of
from models.events.sources import source_of

Repeat = tuple[Parsed, Parsed | None]  # With the new event that it repeats, or None if that one is stored already.


@dataclass
class Sorted:
    new: list[Parsed] = field(default_factory=list)
    duplicates: list[Repeat] = field(default_factory=list)
    conflicts: list[Repeat] = field(default_factory=list)


class Arrivals:
    """Sorts out events among themselves, in memory."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._first: dict[str, Parsed] = {}  # By id. Nearly every id is only here.
        self._alike: dict[tuple[str, str], dict[str | None, Parsed]] = {}  # By key and id, and then by source.

    def sort_out(self, events: Iterable[Parsed]) -> Sorted:
        found = Sorted()
        for parsed in events:
            if (first := self._first.setdefault(parsed.event.event_id, parsed)) is parsed:
                found.new.append(parsed)
            elif (first.event_type, first.text) == (parsed.event_type, parsed.text):
                found.duplicates.append((parsed, first))
            else:
                self._sort_out_repeat(parsed, first, found)
        return found

    def _sort_out_repeat(self, parsed: Parsed, first: Parsed, found: Sorted) -> None:
        if first.identity not in self._alike:
            self._alike[first.identity] = {source_of(first.message): first}
        alike, at = self._alike.setdefault(parsed.identity, {}), parsed.event.occurred_at
        at_that_time = (one for one in alike.values() if one.event.occurred_at == at)
        if same := next((one for one in at_that_time if _is_same(parsed, one.event_type, one.text, one.event)), None):
            found.duplicates.append((parsed, same))
        elif (earlier := alike.setdefault(source_of(parsed.message), parsed)) is not parsed:
            found.conflicts.append((parsed, earlier))
        else:
            parsed.notices += (SHARED_ID,)
            found.new.append(parsed)


def duplicates_of(codec: Codec, event_type: str, text: str, events: Iterable[Parsed]) -> Iterator[Parsed]:
    """Those of the events that have this one's content. A stored event that cannot be read equals only its own text."""
    first: Event | None = None
    for parsed in events:
        if (event_type, text) == (parsed.event_type, parsed.text):
            yield parsed
            continue
        with suppress(Invalid):
            if _is_same(parsed, event_type, text, first := first or codec.decode(event_type, text)):
                yield parsed


def _is_same(parsed: Parsed, event_type: str, text: str, first: Event) -> bool:
    """A declared type is compared by its declared fields, and any other as a JSON value."""
    if first.occurred_at != parsed.event.occurred_at:
        return False
    if type(first) is not Event:
        return _equal(first, parsed.event)
    return event_type == parsed.event_type and same_content(text, parsed.text)


def once_each(codec: Codec, entries: Iterable[Entry], keys: Container[str]) -> Iterator[Entry]:
    """Of events that a merge or an amendment has made equal, only the first counts. Only these keys have any.

    The entries must be of declared types, and each key's must come together. One that cannot be decoded is kept.
    """
    key, seen = None, dict[str, list[Event]]()
    for entry in entries:
        if entry.ordering_key != key:
            key, seen = entry.ordering_key, {}
        if key not in keys or _is_first(codec, entry, seen):
            yield entry


def _is_first(codec: Codec, entry: Entry, seen: dict[str, list[Event]]) -> bool:
    with suppress(Exception):  # The fold decodes it again, and reports the cause.
        event = as_merged(codec.decode(entry.event_type, entry.text), entry.ordering_key)
        if any(_equal(event, earlier) for earlier in seen.setdefault(event.event_id, [])):
            return False
        seen[event.event_id].append(event)
    return True


def _equal(one: Event, other: Event) -> bool:
    return type(one) is type(other) and _content(one) == _content(other)


def _content(event: Event) -> list[Any]:
    values = zip(astuple(event), _known_names(type(event)), strict=True)
    return [folded(value) if names and value and folded(value) in names else value for value, names in values]


@cache
def _known_names(event_class: type[Event]) -> list[set[str]]:
    kind = inspect.type_info(event_class)
    assert isinstance(kind, inspect.StructType)
    return [set(map(folded, known_names_of(field.type))) for field in kind.fields]
