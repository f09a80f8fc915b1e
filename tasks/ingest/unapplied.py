"""Explaining why a void or an amendment has no effect, and giving each such correction one notice."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from models.events import notices as kinds
from models.events.corrections import MERGED, VOIDED
from models.events.envelope import RESERVED
from models.events.keys import PREFIXES
from models.events.message import Noticed
from models.events.notices import Notice
from models.events.parsed import Parsed
from models.events.parsing import Parser
from tasks.db.database import Statements, Transaction
from tasks.ingest import notices
from tasks.journal import append_lock, browsing, corrections, lookup, merges
from tasks.journal.corrections import Waiting
from tasks.journal.stored_text import JournalRow
from tasks.runtime.service import Service

_SAMPLE = 3  # How many events with the target's id are examined for the cause.
_AT_ONCE = 1000


def causes(tx: Statements, parser: Parser, waiting: Collection[Waiting]) -> dict[int, Notice]:
    """By position, why each of these corrections is linked to no event. Voids of merges work, and are left out."""
    voids = browsing.at(tx, (one.position for one in waiting if one.event_type == VOIDED and one.device_mark is None))
    named = {one.position: parser.named_key(VOIDED, one.text) or "" for one in voids}
    of_merges, types = merges.ids_under(tx, set(named.values())), defaultdict(list)
    for event in lookup.with_ids(tx, {one.target_id for one in waiting}, _SAMPLE):
        types[event.event_id].append(event.event_type)
    left = (one for one in waiting if (named.get(one.position), one.target_id) not in of_merges)
    of_devices = {(one.ordering_key, one.target_id) for one in waiting if one.device_mark is not None}
    met = {(one.ordering_key, one.event_id) for one in lookup.identities_under(tx, of_devices)}
    return {one.position: _cause(one, types[one.target_id], (one.ordering_key, one.target_id) in met) for one in left}


def _cause(correction: Waiting, types_with_the_id: list[str], has_met_target: bool) -> Notice:
    if not types_with_the_id:
        return kinds.TARGET_MISSING
    if correction.device_mark and (has_met_target or MERGED in types_with_the_id):
        return kinds.TARGET_CLOSED
    if all(event_type.startswith(RESERVED) for event_type in types_with_the_id):
        return kinds.TARGET_UNCORRECTABLE
    keyless = correction.ordering_key == PREFIXES["event_id"] + correction.target_id
    return kinds.NO_KEY if keyless else kinds.TARGET_ELSEWHERE


def why(tx: Statements, parser: Parser, entry: JournalRow) -> str | None:
    """Why this entry has no effect, if it is a correction that has none."""
    if entry.event_type == MERGED:
        people = merges.plan(tx, parser, [entry.ordering_key]).people
        own = [one for one in people.standing if (one.old, one.event_id) == (entry.ordering_key, entry.event_id)]
        if people.in_effect.get(entry.ordering_key) in own:
            return None
        return f"skipped: {people.why_no_effect(own[0]).text if own else 'voided'}"
    if cause := causes(tx, parser, corrections.waiting_at(tx, [entry.position])).get(entry.position):
        return f"{'waiting' if cause == kinds.TARGET_MISSING else 'skipped'}: {cause.text}"
    effect = corrections.of_events(tx, corrections.targets_of(tx, [entry.position]))
    if not effect or any(one.position == entry.position for one in effect.values()):
        return None
    if entry.sent_as.from_device and not all(one.from_device for one in effect.values()):
        return "skipped: a user's token sent it, so it yields to another correction of the same event"
    return "skipped: a later correction of the same event counts"


def among(tx: Transaction, parser: Parser, accepted: Sequence[Parsed]) -> list[Noticed]:
    """Notices for new corrections, and for earlier ones that name a new event. A missing target gets none yet."""
    if not (marked := [parsed for parsed in accepted if parsed.refolds or parsed.of_a_merge]):
        return []
    by_id = {one.event.event_id: one.message.line for one in marked}
    lines = {one.position: one.message.line for one in marked if one.target_id}
    waiting = corrections.unnoticed(tx, {*by_id, *(one.target_id for one in marked if one.target_id)})
    found = causes(tx, parser, waiting)
    return _noticed(
        tx,
        [(one, lines.get(one.position, by_id.get(one.target_id, 0))) for one in waiting],
        {position: cause for position, cause in found.items() if cause != kinds.TARGET_MISSING},
    )


def notice_the_overdue(service: Service) -> None:
    """Give a notice to each correction that has waited too long, or that an unmerge has parted from its target."""
    if not corrections.overdue(service.database, service.timing.correction_wait, 1):
        return
    with service.database.transaction() as tx:
        append_lock.lock(service, tx)
        tx.limit_lock_waits(service.timing.inline_lock_wait)  # A long move may hold a correction's row.
        waiting = corrections.overdue(tx, service.timing.correction_wait, _AT_ONCE)
        found = causes(tx, service.registry.parser, waiting)
        notices.record(tx, notices.summed(_noticed(tx, [(one, 0) for one in waiting], found)))
        corrections.set_noticed(tx, [one.position for one in waiting])


def _noticed(tx: Transaction, waiting: list[tuple[Waiting, int]], found: dict[int, Notice]) -> list[Noticed]:
    corrections.set_noticed(tx, found)
    own = [(one, line, found[one.position]) for one, line in waiting if one.position in found]
    return [Noticed(cause.kind, one.event_type, 1, cause.text, one.position, line) for one, line, cause in own]
