"""`events redact`: removing a field that should never have been sent, wherever the service has it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from models.errors import Invalid
from models.events.corrections import AMENDED, MOVED
from models.events.names import folded
from models.events.redacted_messages import RedactableMessage
from models.events.redaction import REDACTED, amended_type
from models.quantities import counted
from tasks.audit import actions
from tasks.db.arguments import checked_id
from tasks.db.errors import Problem
from tasks.journal import aliases, browsing, corrections, entries, lookup, named_events
from tasks.journal.kept_messages import KeptMessage
from tasks.journal.stored_text import JournalRow
from tasks.operations.correcting import pinned
from tasks.operations.pending_erasures import wait_for_workers
from tasks.operations.redactor import KEPT, Redactor
from tasks.projection import lanes, reconcile
from tasks.queries import stored_events
from tasks.queries.event_filter import Filter
from tasks.runtime.extension import Holder, extensions_of
from tasks.runtime.service import Service


@dataclass
class Redacted:
    events: int = 0  # Including amendments.
    messages: int = 0  # Dead letters and rejected messages.
    failed: dict[int, str] = field(default_factory=dict)  # Why each of these events keeps the field, by position.
    pending: list[str] = field(default_factory=list)  # What may still have it, and why.


def forecast(service: Service, chosen: Filter, names: Sequence[str]) -> Redacted:
    return _redact(service, pinned(service, chosen), names, apply=False)


def redact(service: Service, chosen: Filter, names: Sequence[str]) -> Redacted:
    """Redact the chosen events. It is safe to interrupt: a repeat redacts what is left, and says what is pending."""
    with actions.recording(service, "redact", chosen=chosen, fields=list(names)) as entry:
        redacted = _redact(service, pinned(service, chosen), names, apply=True)
        entry.count(redacted)
        entry.leave_pending(*redacted.pending)
        if redacted.failed:
            entry.fail(f"{counted(len(redacted.failed), 'event')} could not be redacted")
    return redacted


def _redact(service: Service, chosen: Filter, names: Sequence[str], *, apply: bool) -> Redacted:
    names, redacted, keys = [checked_id("the field's name", one).strip() for one in names], Redacted(), set[str]()
    if not names or {"", folded(REDACTED)} & set(map(folded, names)):
        raise Problem(f"name a field to redact, other than {REDACTED}")
    _check_ids(service, chosen)
    by_id = bool(chosen.event_ids)
    redactor = Redactor(service, lambda _: names, redacted.failed.__setitem__, by_operator=True, drops_binary=by_id)
    for page in _events(service, chosen, redacted):
        redacted.events += redactor.redact(page) if apply else sum(1 for _ in redactor.needed(page))
        keys.update(one.ordering_key for one in page)
    redacted.messages = _in_kept_messages(service, chosen, names, apply=apply)
    if apply:
        redacted.pending = list(_pending(service, keys))
    return redacted


def _check_ids(service: Service, chosen: Filter) -> None:
    """Raise `NotFound` for an id that no event, waiting amendment, rejected message or dead letter has."""
    database, unknown = service.database, set(chosen.event_ids).difference(_stored_ids(service, chosen))
    unknown.difference_update(one.target_id for one in _waiting(service, chosen))
    for one in (one for table in KEPT for one in table.all(database)) if unknown else ():
        kept = RedactableMessage(service.registry.parser, one.message)
        unknown = {event_id for event_id in unknown if not _matches(Filter([event_id]), one, kept)}
    named_events.require(database, unknown, chosen.ordering_key)


def _stored_ids(service: Service, chosen: Filter) -> list[str]:
    return [one.event_id for one in named_events.find(service.database, chosen.event_ids, chosen.ordering_key)]


def _waiting(service: Service, chosen: Filter) -> list[corrections.Waiting]:
    keys = chosen.ordering_key and aliases.of_person(service.database, chosen.ordering_key)
    found = corrections.waiting_for(service.database, chosen.event_ids)
    return [one for one in found if one.event_type == AMENDED and (not keys or one.ordering_key in keys)]


def _events(service: Service, chosen: Filter, redacted: Redacted) -> Iterator[list[JournalRow]]:
    """The chosen events, and the amendments that name them or hold an event of the chosen type, each once."""
    database, seen, on_damaged = service.database, set[int](), redacted.failed.__setitem__

    def unseen(events: Collection[JournalRow]) -> list[JournalRow]:
        new = [one for one in events if one.event_type != MOVED and one.position not in seen]
        seen.update(one.position for one in new if one.event_type == AMENDED)
        return new

    if chosen.event_ids:
        yield from map(unseen, browsing.pages(database, sorted(one.position for one in _waiting(service, chosen))))
        if not (chosen := replace(chosen, event_ids=_stored_ids(service, chosen))).event_ids:
            return
    for page in stored_events.pages(service, database, chosen, on_damaged):
        yield unseen([event for event, _ in page])
        naming = [at for event, effect in page if effect for at in corrections.naming(database, event.position)]
        yield from map(unseen, browsing.pages(database, sorted(set(naming)), AMENDED))
    if chosen.event_type and not chosen.event_ids:
        for page in stored_events.pages(service, database, replace(chosen, event_type=AMENDED), on_damaged):
            yield unseen([event for event, _ in page if _amends_to(event, chosen.event_type)])


def _amends_to(event: JournalRow, event_type: str) -> bool:
    try:
        return amended_type(event.event_type, event.text) == event_type
    except Invalid:
        return True  # So that the redactor reports it.


def _in_kept_messages(service: Service, chosen: Filter, names: Sequence[str], *, apply: bool) -> int:
    """Redact the matching conflicts and rejected messages, and return their number.

    They have no position, so a range of positions is translated into a range of arrival times.
    """
    database, count = service.database, 0
    keys = chosen.ordering_key and set(aliases.of_person(database, chosen.ordering_key))
    first, last = chosen.from_position or 1, chosen.to_position
    since = lookup.received_by(database, first - 1) if first > 1 else None
    until = lookup.received_by(database, last + 1) if last is not None and last < entries.head(database) else None
    for table in KEPT:
        for one in (one for one in table.all(database) if one.stored_as is None):
            if (keys and keys.isdisjoint(one.ordering_keys)) or not _within(one.arrived_at, since, until):
                continue
            kept = RedactableMessage(service.registry.parser, one.message)
            if _matches(chosen, one, kept) and not kept.is_identified_by(names) and kept.without(names):
                count += 1
                with database.transaction() as tx:  # Beat may have redacted another field meanwhile.
                    for locked in table.locked(tx, "id = %(id)s", {"id": one.id}) if apply else ():
                        if cleaned := RedactableMessage(service.registry.parser, locked.message).without(names):
                            table.replace(tx, locked, *cleaned)
    return count


def _matches(chosen: Filter, one: KeptMessage, kept: RedactableMessage) -> bool:
    """Whether a kept message matches the filter. If a field cannot be read, the text anywhere in it is a match."""
    sent = one.message.data.decode(errors="replace") + str(one.message.attributes)

    def has(value: object, wanted: Collection[str | None]) -> bool:
        texts = [text for text in wanted if text]
        return not texts or (any(text in sent for text in texts) if value is None else str(value) in texts)

    return (
        has(kept.envelope("event_id"), chosen.event_ids)
        and has(kept.event_type, [chosen.event_type])
        and has(kept.fields.get("item_id"), [chosen.item_id])
        and (kept.occurred_at is None or chosen.matches_time(kept.occurred_at, kept.timezone))
        and _within(one.arrived_at, chosen.received_since, chosen.received_until)
    )


def _within(at: datetime | None, since: datetime | None, until: datetime | None) -> bool:
    return at is None or ((since is None or at >= since) and (until is None or at < until))


def _pending(service: Service, keys: Collection[str]) -> Iterator[str]:
    """Refold what this process can, and then describe whatever may still have the field."""
    database, head = service.database, entries.head(service.database)
    for projector in service.registry.with_rows():
        if behind := reconcile.yet_to_refold(database, projector, keys):
            lanes.catch_up(service, projector, behind, head)
            if behind := reconcile.yet_to_refold(database, projector, behind):
                yield (
                    f"the projector {projector.name} has yet to refold {counted(len(behind), 'key')}; "
                    "`projections status` says whether it is paused or has parked them"
                )
    by, left = database.value("SELECT now()"), set(keys)

    def look() -> list[Holder]:
        """The present holders. A key that had no holder once is not checked again, however many events it gets."""
        found = [one for extension in extensions_of(service) for one in extension.behind_on(service, left, by)]
        left.intersection_update(key for one in found for key in one.keys)
        return found

    yield from wait_for_workers(service, look)
    yield from (one.text for extension in extensions_of(service) for one in extension.redacting(service))
