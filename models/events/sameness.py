"""What an event is that comes with a known `event_id`: a duplicate, a conflict, or another event."""

from collections.abc import Container, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from datetime import datetime
from functools import cache
from typing import Any, cast

from msgspec import Struct, inspect, to_builtins
from msgspec.structs import astuple

from models.events.codec import Codec
from models.events.corrections import as_merged
from models.events.documents import content_in
from models.events.envelope import Event
from models.events.message import Entry
from models.events.names import folded
from models.events.notices import SHARED_ID
from models.events.parsed import Parsed
from models.events.shapes import known_names_of
from models.events.sources import source_of

_PLAIN = frozenset({str, int, float, datetime, type(None)})

Repeat = tuple[Parsed, Parsed | None]  # With the new event that it repeats, or None if that one is stored already.


@dataclass
class Sorted:
    new: list[Parsed] = field(default_factory=list)
    duplicates: list[Repeat] = field(default_factory=list)
    conflicts: list[Repeat] = field(default_factory=list)


class Arrivals:
    """Sorts out events among themselves, in memory."""

    def __init__(self) -> None:
        self._first: dict[str, Parsed] = {}  # By id. Nearly every event is only here.
        self._repeated: set[str] = set()  # The ids whose events are also in the next two.
        self._by_content: dict[Hashable, Parsed] = {}
        self._by_identity: dict[Hashable, Parsed] = {}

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
        if first.event.event_id not in self._repeated:
            self._repeated.add(first.event.event_id)
            self._by_content[content_of(first)] = self._by_identity[identity_of(first)] = first
        if same := self._by_content.get(content := content_of(parsed)):
            found.duplicates.append((parsed, same))
        elif (earlier := self._by_identity.setdefault(identity_of(parsed), parsed)) is not parsed:
            found.conflicts.append((parsed, earlier))
        else:
            self._by_content[content] = parsed
            parsed.notices += (SHARED_ID,)
            found.new.append(parsed)


def identity_of(parsed: Parsed) -> tuple[str, str, str | None]:
    return *parsed.identity, source_of(parsed.message)


def content_of(parsed: Parsed) -> Hashable:
    """Equal for duplicates. A declared type is compared by its declared fields, and any other as a JSON value."""
    return _content(parsed.event_type, parsed.text, parsed.event)


def stored_content(codec: Codec, event_type: str, text: str) -> Hashable:
    """None if the event cannot be read."""
    with suppress(ValueError):
        return _content(event_type, text, codec.decode(event_type, text))
    return None


def once_each(codec: Codec, entries: Iterable[Entry], keys: Container[str]) -> Iterator[Entry]:
    """Of events that a merge or an amendment has made equal, only the first counts. Only these keys have any.

    Each key's entries must come together. One that cannot be decoded is kept, so that its fold reports the cause.
    """
    key, first, repeated = None, dict[str, Entry](), set[Hashable]()
    for entry in entries:
        if entry.ordering_key != key:
            key, first, repeated = entry.ordering_key, {}, set()
        if key in keys:
            with suppress(Exception):
                earlier = first.setdefault(codec.decode(entry.event_type, entry.text).event_id, entry)
                if earlier is not entry:
                    repeated.add(_merged_content(codec, earlier))
                    if (content := _merged_content(codec, entry)) in repeated:
                        continue
                    repeated.add(content)
        yield entry


def _merged_content(codec: Codec, entry: Entry) -> Hashable:
    event = as_merged(codec.decode(entry.event_type, entry.text), entry.ordering_key)
    return _content(entry.event_type, entry.text, event)


def _content(event_type: str, text: str, event: Event) -> Hashable:
    if type(event) is Event:
        return event_type, event.occurred_at, _frozen(content_in(text))
    values = zip(astuple(event), _known_names(type(event)), strict=True)
    return type(event), *(
        folded(one) if names and one and folded(one) in names else _frozen(one) for one, names in values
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
def _known_names(event_class: type[Event]) -> list[set[str]]:
    kind = inspect.type_info(event_class)
    assert isinstance(kind, inspect.StructType)
    return [set(map(folded, known_names_of(field.type))) for field in kind.fields]
