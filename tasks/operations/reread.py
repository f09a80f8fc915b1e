"""Reread: read the stored messages again with today's readers and settings, and refold what that changes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from models.errors import Invalid
from models.events.codec import Codec
from models.events.corrections import AMENDED, MERGED, MOVED, VOIDED
from models.events.envelope import RESERVED
from models.events.parsed import Parsed
from models.events.redaction import as_folded
from tasks.db.database import Transaction
from tasks.journal import aliases, append_lock, browsing, corrections, entries, expiries, gaps, moves, originals
from tasks.journal.stored_text import PAGE_BYTES, JournalRow
from tasks.operations import reread_moves
from tasks.operations.reread_moves import Change, Plan
from tasks.projection import checkpoints, discards
from tasks.projection.projector_state import EVENTS_MOVED
from tasks.refold import rebuild_jobs
from tasks.runtime.extension import extensions_of
from tasks.runtime.service import Service

_KEPT_REASONS = 10


@dataclass
class Report:
    events: int = 0
    changed: Counter[str] = field(default_factory=Counter)  # Changed events, by their new type.
    erased: int = 0  # Events that turn out to belong to an erased key, and are deleted.
    duplicates: int = 0  # Events that turn out to repeat a stored event, and are deleted.
    unreadable: int = 0  # Events that would be rejected today or cannot move, and stay as they are.
    reasons: dict[int, str] = field(default_factory=dict)  # The reasons for the first unreadable events, by position.
    damaged: Counter[str] = field(default_factory=Counter)  # Events in damaged segments, by the cause.
    projectors: list[str] = field(default_factory=list)  # The projectors that must be rebuilt.

    def add(self, plan: Plan, projectors: list[str]) -> None:
        self.changed.update(new.event_type for _, new in plan.replaced.values())
        self.erased += len(plan.erased)
        self.duplicates += len(plan.duplicates)
        self.projectors = sorted({*self.projectors, *projectors})
        for position, reason in plan.staying.items():
            self.leave(position, reason)

    def leave(self, position: int, reason: str) -> None:
        self.unreadable += 1
        if self.unreadable <= _KEPT_REASONS:
            self.reasons[position] = reason


def reread(service: Service, event_type: str | None = None, *, apply: bool, may_delete: bool = True) -> Report:
    """Reread the stored events. Without `apply`, only report. If interrupted, the changes so far are still refolded.

    Without `may_delete`, a page in which any event would be deleted is counted but not changed.
    """
    report = Report()
    for page in _changed(service, event_type, report):
        with service.database.transaction(snapshot=not apply) as tx:
            locked = append_lock.lock(service, tx) if apply else None
            plan = reread_moves.plan(tx, service.registry.parser, page)
            types = {name for old, new in plan.changes for name in (old.event_type, new.event_type)}
            with_rows = service.registry.with_rows()
            affected = [one.name for one in with_rows if types & {*(one.event_types or ()), VOIDED, AMENDED}]
            if (plan.erased or plan.duplicates) and not may_delete:
                affected = []
            elif locked and plan.changes:
                _store(service, tx, plan, affected)
                locked.awaits_targets = corrections.any_waiting(tx)
                locked.save(tx)
        report.add(plan, affected)
    return report


def _changed(service: Service, event_type: str | None, report: Report) -> Iterator[list[Change]]:
    page, size = list[Change](), 0
    every = range(1, entries.head(service.database) + 1)
    stored = browsing.pages(service.database, every, event_type, on_damaged=lambda _, why: report.damaged.update([why]))
    for old in (one for events in stored for one in events if one.event_type != MOVED):
        report.events += 1
        try:
            new = service.registry.parser.parse(old.message)
            if new.event.event_id != old.event_id:
                raise Invalid("its event_id would change")
            if MERGED in (old.event_type, new.event_type) and new.text != old.text:
                raise Invalid("it would become or change a merge; send that as a new event")
        except Invalid as reason:
            report.leave(old.position, str(reason))
            continue
        if (key := new.ordering_key) != old.ordering_key:
            key = aliases.resolved(service.database, key)
        if (new.event_type, key, new.text) == (old.event_type, old.ordering_key, old.text):
            continue
        if new.device_mark and (service.registry.parser.closed_type(new) or key != old.ordering_key):
            report.leave(old.position, "a user's token sent it, and may not send what it would become")
        else:
            page.append((old, new))
            if (size := size + len(old.message.data) + len(new.text)) >= PAGE_BYTES:
                yield page
                page, size = [], 0
    if page:
        yield page


def _old_versions(service: Service, plan: Plan) -> Iterator[gaps.Version]:
    """The aggregate versions that the changed events had, which must still count as received."""
    for old, _ in plan.changes:
        with suppress(Invalid):
            if not old.event_type.startswith(RESERVED):
                yield from gaps.versions_of([service.registry.parser.codec.envelope(old.event_type, old.text)])


def _has_other_personal(codec: Codec, old: JournalRow, new: Parsed) -> bool:
    """Whether the reread makes a value personal, as when the event's type was undeclared before."""
    was, now = (codec.personal_values(*as_folded(one.event_type, one.text)) for one in (old, new))
    return any(value is not None and value not in was for value in now)


def _store(service: Service, tx: Transaction, plan: Plan, affected: list[str]) -> None:
    """Apply the plan. It locks every lane, so that no lane is folding an event that changes or moves."""
    checkpoints.lock_every_projector(service, tx)
    kept = {position: new for position, (_, new) in plan.replaced.items()}
    gaps.erase(tx, {*_old_versions(service, plan)} - {*gaps.versions_of(new.event for new in kept.values())})
    replaced = originals.replace(tx, kept, [*plan.erased, *plan.duplicates])
    corrections.forget(tx, replaced)
    corrections.record(tx, {position: kept[position] for position in replaced})
    corrections.link(tx, {(old.ordering_key, old.event_id) for old, _ in plan.changes})
    moves.mark(tx, {(new.ordering_key, new.target_id or new.event.event_id) for _, new in plan.changes})
    gaps.record(tx, [kept[position] for position in replaced], ())
    expiries.look_again(tx, replaced)
    discards.follow_events(tx, {old.ordering_key for old, _ in plan.changes})
    before = {old.position: (old.event_id, old.ordering_key) for old, _ in plan.changes}
    codec = service.registry.parser.codec
    now_personal = {at: before[at] for at, (old, new) in plan.replaced.items() if _has_other_personal(codec, old, new)}
    for extension in extensions_of(service):
        extension.on_rewrite(service, tx, before)
        extension.on_redaction(service, tx, now_personal, ())  # Their copies were made with those values.
    staying = {old.position for old, new in plan.replaced.values() if new.ordering_key == old.ordering_key}
    leaving = {old.event_type for old, _ in plan.changes if old.position not in staying}
    for projector in map(service.registry.projector, affected):
        loses_events = leaving & {*(projector.event_types or ()), AMENDED}
        rebuild_jobs.owe(service, tx, projector, EVENTS_MOVED if loses_events else "stored events were reread")
