"""Reread: read the stored messages again with today's readers and settings, and refold what that changes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from models.errors import Invalid
from models.events.corrections import AMENDED, MERGED, VOIDED
from models.events.parsed import Parsed
from tasks.db import arrays
from tasks.db.database import Transaction
from tasks.ingest import merges
from tasks.journal import aliases, append_lock, corrections, entries, gaps, originals, tombstones
from tasks.journal.originals import Original
from tasks.journal.stored_text import PAGE_BYTES
from tasks.projection import checkpoints
from tasks.repair import rebuild_jobs
from tasks.runtime.service import Service

_KEPT_REASONS = 10
_MOVE_DISCARDS = """
    UPDATE projection_engine.discards SET ordering_key = moved.key
    FROM unnest(%s::bigint[], %s::text[]) moved (position, key) WHERE discards.position = moved.position
"""

_Changed = list[tuple[Original, Parsed]]


@dataclass
class Report:
    events: int = 0
    changed: Counter[str] = field(default_factory=Counter)  # By the type that they have afterwards.
    erased: int = 0  # They turn out to belong to an erased key, and so are deleted.
    unreadable: int = 0  # They would be rejected today, and so stay as they are.
    reasons: dict[int, str] = field(default_factory=dict)  # Why, for the first of those, by position.
    projectors: list[str] = field(default_factory=list)  # Those that must be refolded.


def reread(service: Service, event_type: str | None = None, *, apply: bool) -> Report:
    """Without `apply` it writes nothing. If it is interrupted, what it has changed is still refolded."""
    report = Report()
    for page in _changed(service, event_type, report):
        types = {name for old, new in page for name in (old.event_type, new.event_type)}
        affected = [
            one.name for one in service.registry.with_rows() if types & {*(one.event_types or ()), VOIDED, AMENDED}
        ]
        report.projectors = sorted({*report.projectors, *affected})
        with service.database.transaction(snapshot=not apply) as tx:
            if apply:
                locked = append_lock.lock(service, tx)
                merges.rekey(tx, [new for _, new in page])
            gone = tombstones.erased(tx, (new.ordering_key for _, new in page))
            report.erased += sum(new.ordering_key in gone for _, new in page)
            report.changed.update(new.event_type for _, new in page if new.ordering_key not in gone)
            if apply:
                _store(service, tx, page, gone, affected)
                locked.awaits_targets = corrections.any_waiting(tx)
                locked.save(tx)
    return report


def _changed(service: Service, event_type: str | None, report: Report) -> Iterator[_Changed]:
    page, size = _Changed(), 0
    for old in originals.up_to(service.database, entries.head(service.database), event_type):
        report.events += 1
        try:
            new = service.registry.parser.parse(old.message)
            if new.event.event_id != old.event_id:
                raise Invalid("its event_id would change")
            if MERGED in (old.event_type, new.event_type) and new.text.encode() != old.data:
                raise Invalid("it would become or change a merge; send that as a new event")
        except Invalid as reason:
            report.unreadable += 1
            report.reasons |= {old.position: str(reason)} if report.unreadable <= _KEPT_REASONS else {}
            continue
        if new.ordering_key != old.ordering_key:
            new.ordering_key = aliases.resolved(service.database, new.ordering_key)
        if (new.event_type, new.ordering_key, new.text.encode()) != (old.event_type, old.ordering_key, old.data):
            page.append((old, new))
            if (size := size + len(old.message.data) + len(new.text)) >= PAGE_BYTES:
                yield page
                page, size = [], 0
    if page:
        yield page


def _store(service: Service, tx: Transaction, page: _Changed, gone: set[str], affected: list[str]) -> None:
    """Every lane is held, so that none is in the middle of an event that changes or moves to another lane."""
    for projector in sorted(service.registry.projectors.values(), key=lambda one: not one.inline):
        checkpoints.lock_all(service, tx, projector.name)
    kept = {old.position: new for old, new in page if new.ordering_key not in gone}
    replaced = originals.replace(tx, kept, [old.position for old, _ in page if old.position not in kept])
    corrections.forget(tx, replaced)
    corrections.record(tx, {position: kept[position] for position in replaced})
    gaps.record(tx, [kept[position] for position in replaced], ())
    tx.run(_MOVE_DISCARDS, [arrays.array(kept), arrays.array(new.ordering_key for new in kept.values())])
    before = {old.position: (old.event_id, old.ordering_key) for old, _ in page}
    for extension in service.registry.extensions:
        extension.on_rewrite(service, tx, before)
    for projector in map(service.registry.projector, affected):
        rebuild_jobs.owe(tx, projector, "stored events were reread")
        rebuild_jobs.start(service, tx, projector)
