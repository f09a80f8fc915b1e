"""An operator's voids and restores. Each only appends corrections, as any publisher could."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any
from uuid import uuid4

from typing_extensions import TypedDict

from models.errors import Invalid
from models.events.corrections import AMENDED, MERGED, VOIDED
from models.events.documents import encoded, exact_value_of
from models.events.envelope import EPOCH, RESERVED
from models.events.keys import user_of
from models.events.message import Message
from models.events.parsed import ALREADY_READ
from models.events.sameness import once_each
from tasks.audit import actions
from tasks.db.errors import Problem
from tasks.ingest import intake
from tasks.journal import aliases, browsing, entries, lookup
from tasks.journal.segments import OnDamaged
from tasks.journal.stored_text import Whole
from tasks.queries import stored_events
from tasks.queries.event_filter import Filter
from tasks.queries.stored_events import Found
from tasks.runtime.service import Service

_SAMPLE = 5
_MAX_REASON = 1000


@dataclass
class Forecast:
    events: int
    sample: list[stored_events.EventSummary]
    to_position: int  # Give it with the correction, so that events which arrive meanwhile are left alone.


@dataclass
class Outcome:
    corrected: int
    rejected: int  # As by an inline rule. They are kept with the other rejected messages.
    reasons: list[str]  # The first few.
    position: int
    waiting: int = 0  # A strict projector cannot check these now. Nothing is stored, so repeat the command later.


class Erasable(TypedDict):
    user_ids: list[str]  # All the ids that are merged with this one.
    events: int


def pinned(service: Service, chosen: Filter) -> Filter:
    """The filter without the events that arrive from now on, so that what was shown is what is corrected."""
    if chosen.is_everything:
        raise Problem("say which events: give their ids, or a filter")
    head = entries.head(service.database)
    return replace(chosen, to_position=head if chosen.to_position is None else min(head, chosen.to_position))


def forecast(service: Service, chosen: Filter, *, restore: bool) -> Forecast:
    """Of a filter that is `pinned`."""
    found = Forecast(0, [], chosen.to_position or 0)
    _check_namesakes(service, chosen, restore)
    for page in _open(service, chosen, restore):
        found.events += len(page)
        found.sample += [stored_events.summary(service, one) for one in page[: _SAMPLE - len(found.sample)]]
    return found


def correct(service: Service, chosen: Filter, reason: str | None, *, restore: bool) -> Outcome:
    """Void the events, or restore them to what was first sent. Repeating it corrects only those that are left."""
    with actions.recording(service, "restore" if restore else "void", chosen=chosen, reason=reason) as entry:
        outcome = _correct(service, chosen, reason, restore)
        entry["ok"] = not (outcome.rejected or outcome.waiting)
    return outcome


def _correct(service: Service, chosen: Filter, reason: str | None, restore: bool) -> Outcome:
    outcome, appender = Outcome(0, 0, [], entries.head(service.database)), intake.Appender(service)
    _check_namesakes(service, chosen := pinned(service, chosen), restore)
    damaged = dict[int, str]()
    for page in _open(service, chosen, restore, damaged.__setitem__):
        now = service.now()
        ordered = page if restore else reversed(page)  # Under an inline rule, later events can depend on earlier ones.
        keys = _keys_as_sent(service, [event for event, _ in page])
        messages = as_messages([_correction(one, keys[one[0].position], now, restore) for one in ordered], reason)
        receipt = appender.append(messages).then(appender.give_up())
        outcome.corrected += receipt.accepted
        outcome.rejected += len(receipt.rejections)
        outcome.waiting += len(receipt.waiting)
        outcome.reasons += [one.reason for one in receipt.rejections + receipt.waiting][
            : _SAMPLE - len(outcome.reasons)
        ]
        outcome.position = receipt.position
    outcome.waiting += len(damaged)
    outcome.reasons += sorted(set(damaged.values()))[:_SAMPLE]
    return outcome


def _open(
    service: Service, chosen: Filter, restore: bool, on_damaged: OnDamaged = lambda *_: None
) -> Iterator[list[Found]]:
    """Only the pass that corrects them reports the events in damaged segments."""

    def would_change(found: Found) -> bool:
        event, correction = found
        if event.event_type.startswith(RESERVED):
            if chosen.event_ids and event.event_type == MERGED:
                raise Problem(f"{event.event_id!r} is a merge; undo it with `projections unmerge`")
            if chosen.event_ids:
                raise Problem(f"{event.event_id!r} is a correction, which cannot be corrected; name the event itself")
            return False
        if correction and correction.from_device:  # Even if it has the same effect, the user could take it back.
            return True
        if not restore:
            return correction is None or correction.event_type is not None
        return correction is not None and not (correction.replacement and _same(correction.replacement.text, found))

    pages = stored_events.pages(service, service.database, chosen, on_damaged)
    return filter(None, (list(filter(would_change, page)) for page in pages))


def _check_namesakes(service: Service, chosen: Filter, restore: bool) -> None:
    """A correction applies to every event of its key with that id, so all of those must be meant."""
    database, parser = service.database, service.registry.parser
    for page in _open(service, chosen, restore):
        alike = defaultdict[tuple[str, str], list[int]](list)
        for one in sorted(lookup.identities_under(database, {(one.ordering_key, one.event_id) for one, _ in page})):
            alike[one.ordering_key, one.event_id] += [] if one.event_type.startswith(RESERVED) else [one.position]
        for (key, event_id), positions in (item for item in alike.items() if len(item[1]) > 1):
            events = [one.entry for found in browsing.pages(database, positions) for one in found]
            if restore and len(list(once_each(parser.codec, events, [key]))) > 1:
                raise Problem(
                    f"{key!r} has different events {event_id!r}, which cannot be restored, because an amendment would "
                    "replace them all with one; send them again with new ids"
                )
            meant = stored_events.pages(service, database, replace(chosen, event_ids=[event_id], ordering_key=key))
            if others := set(positions).difference(one.position for found in meant for one, _ in found):
                raise Problem(
                    f"the event at position {min(others)} was not chosen, but would be corrected too, since it also "
                    f"has the key {key!r} and the id {event_id!r}; choose both by that id and key, or leave both out"
                )


def _as_first_sent(found: Found) -> Any:
    try:
        return exact_value_of(found[0].text) | {"event_type": found[0].event_type}
    except (Invalid, TypeError):
        raise Problem(f"the event at position {found[0].position} is damaged, so it cannot be restored") from None


def _same(text: str, found: Found) -> bool:
    return bool(exact_value_of(text) == _as_first_sent(found))


def _keys_as_sent(service: Service, events: list[Whole]) -> dict[int, str]:
    """By position. A void that names the key that its event was sent with stays with it through an unmerge."""
    sent = [(one, service.registry.parser.named_key(one.event_type, one.text) or one.ordering_key) for one in events]
    known = aliases.of_keys(service.database, {key for _, key in sent})
    return {one.position: key if known.resolved(key) == one.ordering_key else one.ordering_key for one, key in sent}


def _correction(found: Found, key: str, now: datetime, restore: bool) -> dict[str, Any]:
    """It must be later than the one in effect, whose sender's clock may have been ahead."""
    event, earlier = found
    after = int(earlier.stamp.split()[0]) if earlier and not earlier.from_device else 0
    at = max(now, EPOCH + timedelta(microseconds=after + 1))
    if restore:
        return {"event_type": AMENDED, "occurred_at": at, "event": _as_first_sent(found)}
    return {
        "event_type": VOIDED,
        "occurred_at": at,
        "voided_event_id": event.event_id,
        "ordering_key": key,
    }


def as_messages(events: list[dict[str, Any]], reason: str | None) -> list[Message]:
    if reason is not None and not (isinstance(reason, str) and len(reason) <= _MAX_REASON):
        raise Problem(f"the reason must be text of at most {_MAX_REASON:,} characters")
    whole = (event | {"event_id": str(uuid4()), "reason": reason} for event in events)
    return [Message(encoded(event), {ALREADY_READ: "true"}) for event in whole]


def erasure_forecast(service: Service, key: str) -> Erasable:
    keys = aliases.of_person(service.database, key)
    positions = browsing.positions_of(service.database, keys[:1], 0, entries.head(service.database))
    return {"user_ids": [str(user_of(one)) for one in keys], "events": len(positions)}
