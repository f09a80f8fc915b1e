"""Corrections: the events that take others back, and the pure functions that apply them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime
from heapq import merge
from operator import attrgetter
from typing import Any

import msgspec

from models.errors import Invalid
from models.events.envelope import RESERVED, Event, Id
from models.events.keys import is_placeholder, user_of
from models.events.message import Entry

VOIDED, AMENDED, MERGED = (f"{RESERVED}{name}" for name in ("Voided", "Amended", "Merged"))
MOVED = f"{RESERVED}Moved"  # Appended for each user who gains or loses events when a merge is made or voided.
ERASED = f"{RESERVED}erased"  # In a stored merge, it stands for an `into_user_id` that has been erased.
INACTIVE = f"{RESERVED}inactive"  # Likewise for a user erased for inactivity. Such a merge has no effect.


class _EventCorrection(Event, frozen=True, kw_only=True):
    """A correction of one event. It names the target's key by the usual id fields, or in `ordering_key`."""

    user_id: Id | None = None
    item_id: Id | None = None
    ordering_key: str | None = None
    reason: str | None = None


class Voided(_EventCorrection, frozen=True, kw_only=True, tag=VOIDED):
    """Takes back the event `voided_event_id`, so that the tables are as if it had never been sent."""

    voided_event_id: Id


class Amended(_EventCorrection, frozen=True, kw_only=True, tag=AMENDED):
    """Replaces an earlier event with the corrected `event`."""

    event: dict[str, Any]


class Merged(Event, frozen=True, tag=MERGED):
    """Makes the events of `user_id` count for `into_user_id`."""

    keyed_by = "user_id"
    user_id: Id
    into_user_id: Id
    reason: str | None = None

    def __post_init__(self) -> None:
        if self.user_id == self.into_user_id:
            raise ValueError("into_user_id is the same as user_id")

    def check(self, received_at: datetime) -> None:
        for name in ("user_id", "into_user_id"):
            if is_placeholder(sent := getattr(self, name)):
                raise Invalid(f"{name} is the placeholder {sent!a}, so the merge would join strangers; send a real id")


CORRECTIONS: frozenset[type[Event]] = frozenset({Voided, Amended, Merged})


class _Amendment(msgspec.Struct):
    event: msgspec.Raw


class Correction(msgspec.Struct):
    """A void or an amendment, joined to the event that it names. Both are under `ordering_key`."""

    ordering_key: str
    target: int  # The target's position.
    stamp: str  # The correction's `time_stamp`.
    event_type: str | None  # The type of the replacement event. None for a void.
    text: str  # The amendment's whole text.
    from_device: bool
    position: int = 0

    @property
    def event_id(self) -> str:
        return self.stamp.split(" ", 1)[1]

    @property
    def replacement(self) -> Entry | None:
        if self.event_type is None:
            return None
        try:
            text = bytes(msgspec.json.decode(self.text, type=_Amendment).event).decode()
        except msgspec.DecodeError:  # The amendment is damaged. Pass it on, so that the fold reports it.
            text = self.text
        return Entry(self.target, self.ordering_key, self.event_type, text)


def in_effect(corrections: Iterable[Correction]) -> dict[int, Correction]:
    """The correction that counts for each target: the latest, except that one from a device always loses."""
    return {one.target: one for one in sorted(corrections, key=lambda one: (not one.from_device, one.stamp, one.text))}


def corrected(entries: Iterable[Entry], effect: Mapping[int, Correction], types: Collection[str]) -> Iterator[Entry]:
    """The events of these types, with corrections applied. `entries` must be sorted by key and position."""
    order = attrgetter("ordering_key", "position")
    replacements = [entry for one in effect.values() if one.event_type in types and (entry := one.replacement)]
    kept = (entry for entry in entries if entry.position not in effect and entry.event_type in types)
    return merge(kept, sorted(replacements, key=order), key=order) if replacements else kept


def as_merged(event: Event, ordering_key: str) -> Event:
    """Give the event the `user_id` of its key. A merge changes an event's key, but not its stored text."""
    user_id = user_of(ordering_key)
    if user_id is None or getattr(event, "user_id", user_id) == user_id:
        return event
    return msgspec.structs.replace(event, user_id=user_id)
