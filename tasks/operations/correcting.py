"""An operator's voids and restores. They only append corrections, as any publisher could."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, Literal
from uuid import uuid4

from models.events.corrections import AMENDED, MERGED, VOIDED, Correction, in_effect
from models.events.documents import encoded
from models.events.envelope import EPOCH, RESERVED
from models.events.message import Message
from models.events.parsed import ALREADY_READ
from models.events.sameness import without_duplicates
from models.quantities import counted
from tasks.audit import actions
from tasks.db.errors import Problem
from tasks.ingest import intake
from tasks.journal import aliases, browsing, corrections, entries, lookup
from tasks.journal.segments import OnDamaged
from tasks.journal.stored_text import JournalRow
from tasks.queries import stored_events
from tasks.queries.event_filter import Filter
from tasks.queries.stored_events import Found, sent_fields
from tasks.runtime.service import Service

# `restore` takes back any void of an event that is named by id. With a filter it takes back only operators' voids, and
# so undoes a `void` with the same filter. `as_sent` takes back every void and amendment.
How = Literal["void", "restore", "as_sent"]

_SAMPLE = 5
_MAX_REASON = 1000


@dataclass
class LeftAlone:
    """Counts of the chosen events that a restore skips, although they stay amended or voided."""

    amended: int = 0
    voided: int = 0  # By their publisher or their user.


@dataclass
class Forecast:
    events: int
    sample: list[stored_events.EventSummary]
    left: LeftAlone
    to_position: int  # Pass this with the correction, so that events which arrive meanwhile are left alone.


@dataclass
class Corrected:
    corrected: int
    rejected: int  # For example by an inline projector. They are kept with the other rejected messages.
    reasons: list[str]  # The first few.
    position: int
    waiting: int = 0  # A strict projector cannot check these now. Nothing is stored, so repeat the command later.
    left: LeftAlone = field(default_factory=LeftAlone)


def pinned(service: Service, chosen: Filter) -> Filter:
    """Limit the filter to the present head, so that an action covers only the events that its forecast showed."""
    if chosen.is_everything:
        raise Problem("say which events: give their ids, or a filter")
    head = entries.head(service.database)
    return replace(chosen, to_position=head if chosen.to_position is None else min(head, chosen.to_position))


def forecast(service: Service, chosen: Filter, how: How) -> Forecast:
    """What `correct` would do. The filter must come from `pinned`."""
    found = Forecast(0, [], LeftAlone(), chosen.to_position or 0)
    _check_shared_ids(service, chosen, how)
    for page in _to_change(service, chosen, how, found.left):
        found.events += len(page)
        found.sample += [stored_events.summary(service, one) for one in page[: _SAMPLE - len(found.sample)]]
    return found


def correct(service: Service, chosen: Filter, reason: str | None, how: How) -> Corrected:
    """Void or restore the chosen events. Repeating the call corrects only the events that are left."""
    action = "void" if how == "void" else "restore"
    with actions.recording(service, action, chosen=chosen, reason=reason, as_sent=how == "as_sent") as entry:
        done = _correct(service, pinned(service, chosen), attribution(reason, entry.who), how)
        entry.count({"events": done.corrected})
        if done.rejected or done.waiting:
            entry.fail(f"{counted(done.rejected, 'correction')} rejected, and {done.waiting:,} could not be checked")
    return done


def _correct(service: Service, chosen: Filter, attributed: dict[str, str | None], how: How) -> Corrected:
    done, appender = Corrected(0, 0, [], entries.head(service.database)), intake.Appender(service)
    _check_shared_ids(service, chosen, how)
    damaged = dict[int, str]()
    for page in _to_change(service, chosen, how, done.left, damaged.__setitem__):
        receipt = appender.append(as_messages(_corrections(service, page, how), attributed)).then(appender.give_up())
        done.corrected += receipt.accepted
        done.rejected += len(receipt.rejections)
        done.waiting += len(receipt.waiting)
        done.reasons += [one.reason for one in receipt.rejections + receipt.waiting][: _SAMPLE - len(done.reasons)]
        done.position = receipt.position
    done.waiting += len(damaged)
    done.reasons += sorted(set(damaged.values()))[:_SAMPLE]
    return done


def _to_change(
    service: Service, chosen: Filter, how: How, left: LeftAlone, on_damaged: OnDamaged = lambda *_: None
) -> Iterator[list[Found]]:
    """Pages of the chosen events that the correction would change. Skipped events are counted in `left`."""
    for page in stored_events.pages(service, service.database, chosen, on_damaged):
        page = [one for one in page if _can_be_corrected(one[0], is_named=bool(chosen.event_ids))]
        changing = [one for one in page if _would_change(one, how)]
        if how == "restore":
            staying = set() if chosen.event_ids else _voided_by_others(service, changing)
            changing = [one for one in changing if one[0].position not in staying]
            left.voided += len(staying)
            left.amended += sum(stored_events.counts_as(*one) == "amended" for one in page)
        if changing:
            yield changing


def _voided_by_others(service: Service, page: list[Found]) -> set[int]:
    """The positions of the events that would be voided even if no operator had voided them."""
    every = corrections.joined_at(service.database, [event.position for event, _ in page])
    voids = browsing.at(service.database, {one.position for one in every if not (one.event_type or one.from_device)})
    operators = {one.position for one in voids if sent_fields(one).get("author")}
    rest = in_effect(one for one in every if one.position not in operators)
    return {target for target, one in rest.items() if one.event_type is None}


def _can_be_corrected(event: JournalRow, *, is_named: bool) -> bool:
    if is_named and event.event_type == MERGED:
        raise Problem(f"{event.event_id!r} is a merge; undo it with `projections unmerge`")
    if is_named and event.event_type.startswith(RESERVED):
        raise Problem(f"{event.event_id!r} is a correction, which cannot be corrected; name the event itself")
    return not event.event_type.startswith(RESERVED)


def _would_change(found: Found, how: How) -> bool:
    state, correction = stored_events.counts_as(*found), found[1]
    if how == "restore":
        return state == "voided"
    if correction and correction.from_device:  # Even if its effect is the same, the user could take it back.
        return True
    return state != ("voided" if how == "void" else None)


def _check_shared_ids(service: Service, chosen: Filter, how: How) -> None:
    """A correction applies to every event of its key with its id, so refuse unless all such events were chosen."""
    database, parser = service.database, service.registry.parser
    for page in _to_change(service, chosen, how, LeftAlone()):
        alike = defaultdict[tuple[str, str], list[int]](list)
        for one in sorted(lookup.identities_under(database, {(one.ordering_key, one.event_id) for one, _ in page})):
            alike[one.ordering_key, one.event_id] += [] if one.event_type.startswith(RESERVED) else [one.position]
        for (key, event_id), positions in (item for item in alike.items() if len(item[1]) > 1):
            events = [one.entry for found in browsing.pages(database, positions) for one in found]
            if how != "void" and len(list(without_duplicates(parser.codec, events, [key]))) > 1:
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


def _restored(event: JournalRow, amendment: Correction | None) -> dict[str, Any]:
    """The fields for the amendment that restores an event.

    They name the user that the event was sent with, so that the amendment follows the event through an unmerge.
    """
    sent, amended = sent_fields(event), amendment and amendment.replacement
    fields = sent_fields(amended) if amended else sent
    if not (sent and fields):
        raise Problem(f"the event at position {event.position} is damaged, so it cannot be restored")
    return fields | {name: sent[name] for name in {"user_id"} & sent.keys() & fields.keys()}


def _keys_as_sent(service: Service, events: list[JournalRow]) -> dict[int, str]:
    """The key that each event was sent with, by position. A void with that key follows the event through an unmerge."""
    sent = [(one, service.registry.parser.named_key(one.event_type, one.text) or one.ordering_key) for one in events]
    known = aliases.of_keys(service.database, {key for _, key in sent})
    return {one.position: key if known.resolved(key) == one.ordering_key else one.ordering_key for one, key in sent}


def _corrections(service: Service, page: list[Found], how: How) -> list[dict[str, Any]]:
    now, events = service.now(), [event for event, _ in page]
    if how == "void":
        keys = _keys_as_sent(service, events)
        return [
            {"event_type": VOIDED, "occurred_at": _after(earlier, now), "voided_event_id": event.event_id}
            | {"ordering_key": keys[event.position]}
            for event, earlier in reversed(page)  # Under an inline rule, later events can depend on earlier ones.
        ]
    every = corrections.joined_at(service.database, [one.position for one in events]) if how == "restore" else []
    before = in_effect(one for one in every if one.event_type)
    return [
        {"event_type": AMENDED, "occurred_at": _after(earlier, now), "event": _restored(one, before.get(one.position))}
        | {"restores": True}  # So that a history can tell it from an amendment that says something new.
        for one, earlier in page
    ]


def _after(earlier: Correction | None, now: datetime) -> datetime:
    """A time for a new correction that is later than the correction in effect, whose sender's clock may be ahead."""
    stamp = int(earlier.stamp.split()[0]) if earlier and not earlier.from_device else 0
    return max(now, EPOCH + timedelta(microseconds=stamp + 1))


def attribution(reason: str | None, author: str | None) -> dict[str, str | None]:
    """The fields that say why an operator made a correction, and who did."""
    if reason is not None and not (isinstance(reason, str) and len(reason) <= _MAX_REASON):
        raise Problem(f"the reason must be text of at most {_MAX_REASON:,} characters")
    return {"reason": reason, "author": author or "an operator"}


def as_messages(events: list[dict[str, Any]], attributed: dict[str, str | None]) -> list[Message]:
    return [Message(encoded(one | {"event_id": str(uuid4())} | attributed), {ALREADY_READ: "true"}) for one in events]
