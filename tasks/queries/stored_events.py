"""Finding stored events, and reporting what each projector did with an event."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from time import monotonic
from typing import Any, Literal

from typing_extensions import TypedDict

from models.errors import Invalid, storable
from models.events.corrections import Correction as Effect
from models.events.documents import as_object, exact_value_of
from models.events.envelope import RESERVED
from models.events.message import Entry
from models.projection.projector import Projector
from tasks.db.arguments import checked_id
from tasks.db.database import Statements
from tasks.db.errors import NotFound, Problem
from tasks.ingest import unapplied
from tasks.journal import aliases, browsing, corrections, entries, lookup, named_events
from tasks.journal.segments import OnDamaged
from tasks.journal.stored_text import JournalRow
from tasks.projection import checkpoints, discards, reconcile
from tasks.queries.event_filter import Filter
from tasks.runtime.service import Service

Found = tuple[JournalRow, Effect | None]  # An event, and the correction that is in effect for it.

_COUNTED_AT_ONCE = 5000


class EventSummary(TypedDict):
    position: int
    event_id: str
    event_type: str
    ordering_key: str
    item_id: str | None
    occurred_at: datetime | None
    received_at: datetime
    corrected: Literal["voided", "amended"] | None


class Counted(TypedDict):
    total: int
    next_position: int | None  # If time ran out, the events up to this position are not counted.


class SentEvent(EventSummary):
    plain: str
    original: str
    attributes: dict[str, str]


class Correction(EventSummary):
    plain: str
    in_effect: bool
    effect: Literal["voided", "amended", "restored"]  # "restored" is an amendment back to the event as sent.
    reason: str | None
    author: str | None  # The operator who made it, or what its publisher gave as `author`.
    from_device: bool


class Amended(TypedDict):
    before: Any
    after: Any


class StoredEvent(SentEvent):
    corrections: list[Correction]
    amended: dict[str, Amended]  # The fields that the amendment in effect changes.
    projectors: dict[str, str]


def pages(
    service: Service, tx: Statements, chosen: Filter, on_damaged: OnDamaged | None = None
) -> Iterator[list[Found]]:
    """The chosen events, in pages. Without `on_damaged`, a damaged segment that may hold one raises `Damaged`."""
    yield from _pages_at(service, tx, chosen, _positions(tx, chosen), on_damaged)


def _pages_at(
    service: Service, tx: Statements, chosen: Filter, positions: Sequence[int], on_damaged: OnDamaged | None = None
) -> Iterator[list[Found]]:
    codec, received = service.registry.parser.codec, (chosen.received_since, chosen.received_until)
    for page in browsing.pages(tx, positions, chosen.event_type, received, on_damaged=on_damaged):
        if page := [event for event in page if chosen.matches_content(codec, event)]:
            effect = corrections.of_events(tx, [event.position for event in page])
            yield [(event, effect.get(event.position)) for event in page]


def search(
    service: Service, chosen: Filter, limit: int, newest_first: bool
) -> tuple[list[EventSummary], int | None, list[str]]:
    """Return a page of summaries, the position where the next page starts, and why any events are left out.

    The page is short if the search reaches TIMING__EVENT_SEARCH.
    """
    damaged = dict[int, str]()
    positions, found = _positions(service.database, chosen)[:: -1 if newest_first else 1], list[Found]()
    start, size, ends = 0, limit + 1, monotonic() + service.timing.event_search
    while start < len(positions) and len(found) <= limit and (not start or monotonic() < ends):
        part = sorted(positions[start : start + size])
        own = [one for page in _pages_at(service, service.database, chosen, part, damaged.__setitem__) for one in page]
        found += reversed(own) if newest_first else own
        start, size = start + size, min(2 * size, 2000)
    following = found[limit][0].position if found[limit:] else positions[start] if start < len(positions) else None
    return [summary(service, one) for one in found[:limit]], following, sorted(set(damaged.values()))


def count(service: Service, chosen: Filter) -> Counted:
    """Count the chosen events from the newest backwards, until TIMING__EVENT_SEARCH is reached."""
    positions, total = _positions(service.database, chosen), 0
    ends = monotonic() + service.timing.event_search
    for end in range(len(positions), 0, -_COUNTED_AT_ONCE):
        if end < len(positions) and monotonic() > ends:
            return Counted(total=total, next_position=positions[end - 1])
        part = positions[max(end - _COUNTED_AT_ONCE, 0) : end]
        total += sum(map(len, _pages_at(service, service.database, chosen, part, lambda *_: None)))
    return Counted(total=total, next_position=None)


def _positions(tx: Statements, chosen: Filter) -> Sequence[int]:
    head = entries.head(tx)
    after, through = max((chosen.from_position or 1) - 1, 0), head if chosen.to_position is None else chosen.to_position
    found: Sequence[int] = range(after + 1, min(through, head) + 1)
    if chosen.event_ids:
        named = named_events.require(tx, chosen.event_ids, chosen.ordering_key)
        return [one.position for one in named if one.position in found]
    if chosen.ordering_key is not None:
        return browsing.positions_of(tx, aliases.of_person(tx, chosen.ordering_key), after, through)
    return found


def _position_of(tx: Statements, event_id: str, key: str | None, position: int | None) -> int:
    if key is None and position is not None:
        key = next((one.ordering_key for one in lookup.identities(tx, [position]) if one.event_id == event_id), None)
    named = named_events.require(tx, [event_id], key) if key or position is None else []
    if not (found := [one.position for one in named if position in (None, one.position)]):
        raise NotFound(f"the journal has no event {event_id!r} at position {position}")
    if len(found) > 1:
        positions = named_events.listed(list(map(str, found)))
        raise Problem(
            f"{named[0].ordering_key!r} has several events {event_id!r}, from different sources or merged users, at "
            f"the positions {positions}; choose one with --position, or with position in a request"
        )
    return found[0]


def summary(service: Service, found: Found) -> EventSummary:
    event, correction = found
    return EventSummary(
        position=event.position,
        event_id=event.event_id,
        event_type=event.event_type,
        ordering_key=event.ordering_key,
        item_id=_text(sent_fields(event).get("item_id")),
        occurred_at=occurred_at(service, event),
        received_at=event.received_at,
        corrected=counts_as(event, correction),
    )


def counts_as(event: Entry | JournalRow, correction: Effect | None) -> Literal["voided", "amended"] | None:
    """How the event is corrected. None if it counts as it was sent, as a restored event does."""
    if correction and correction.event_type is None:
        return "voided"
    return "amended" if amended_fields(event, correction) else None


def amended_fields(event: Entry | JournalRow, correction: Effect | None) -> dict[str, Amended]:
    if not (meant := correction and correction.replacement):
        return {}
    before, after = sent_fields(event), sent_fields(meant)
    changed = (name for name in before | after if before.get(name) != after.get(name))
    return {name: Amended(before=before.get(name), after=after.get(name)) for name in changed}


def sent_fields(event: Entry | JournalRow) -> dict[str, Any]:
    """The event's fields and its type, with numbers at full precision. Empty if the event is damaged."""
    with suppress(Invalid):
        return as_object(exact_value_of(event.text)) | {"event_type": event.event_type}
    return {}


def _text(value: Any) -> str | None:
    return storable(str(value)) if isinstance(value, str | int) else None


def occurred_at(service: Service, event: Entry | JournalRow) -> datetime | None:
    with suppress(Invalid):
        return service.registry.parser.codec.envelope(event.event_type, event.text).occurred_at
    return None


def as_sent(service: Service, found: Found) -> SentEvent:
    event = found[0]
    original = event.text if event.original is None else bytes(event.original).decode(errors="backslashreplace")
    attributes = json.loads(event.attributes or "{}")
    return {**summary(service, found), "plain": event.text, "original": original, "attributes": attributes}


def show(service: Service, event_id: str, key: str | None = None, position: int | None = None) -> StoredEvent:
    with service.database.transaction(snapshot=True) as tx:
        position = _position_of(tx, checked_id("the event_id", event_id), key, position)
        [[(event, correction)]] = _pages_at(service, tx, Filter(), [position])
        every = {one.position: one for one in corrections.joined_at(tx, [position]) if one.target == position}
        naming = browsing.at(tx, every)
        listed = [_correction(service, event, one, every[one.position], correction) for one in naming]
        idle = unapplied.why(tx, service.registry.parser, event)
        outcomes = {one.name: idle or _outcome(tx, one, event, correction) for one in service.registry.with_rows()}
    changes = amended_fields(event, correction)
    return {**as_sent(service, (event, correction)), "corrections": listed, "amended": changes, "projectors": outcomes}


def _correction(
    service: Service, target: JournalRow, own: JournalRow, effect: Effect, in_effect: Effect | None
) -> Correction:
    fields = sent_fields(own)
    return Correction(
        **summary(service, (own, None)),
        plain=own.text,
        in_effect=bool(in_effect and in_effect.position == own.position),
        effect=counts_as(target, effect) or "restored",
        reason=_text(fields.get("reason")),
        author=None if effect.from_device else _text(fields.get("author")),
        from_device=effect.from_device,
    )


def _outcome(tx: Statements, projector: Projector, event: JournalRow, correction: Effect | None) -> str:
    key, types = event.ordering_key, projector.event_types or ()
    is_correction = event.event_type.startswith(RESERVED) and projector.owns(key)
    if not (is_correction or event.event_type in types or (correction and correction.event_type in types)):
        return "skipped: it has no fold for the type"
    if event.position in discards.of_keys(tx, projector, [key]).get(key, ()):
        return "skipped: discarded"
    through = reconcile.positions(tx, projector, [key]).get(key, 0)
    if event.position > through:
        return "held: its key is parked" if key in checkpoints.parked_keys(tx, projector) else "waiting"
    applied = corrections.of_keys(tx, {key: through}).get(event.position)
    pending = "" if applied == correction else "; a correction is waiting"
    if (state := counts_as(event, applied)) is None:
        return f"applied{pending}"
    return f"{'applied: as' if applied and applied.event_type in types else 'skipped:'} {state}{pending}"
