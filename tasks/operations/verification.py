"""`verify`: check the engine's records, refold the keys, and report or repair what differs."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from models.events.masking import MASK
from models.projection.changes import Change
from models.projection.columns import key_text
from models.projection.derived import Derived
from models.quantities import counted
from tasks.audit import actions
from tasks.audit.entries import Entry
from tasks.db.errors import Problem, Unwritable
from tasks.derived import checking, sink, sources
from tasks.derived.sources import Span
from tasks.journal import aliases, audit
from tasks.operations import key_records
from tasks.projection import drift, reconcile, rollups
from tasks.projection.fold_watchdog import Watchdog
from tasks.refold import chunks, journal_checks
from tasks.runtime.service import Service

log = logging.getLogger(__name__)

_CHUNK = 5000  # Events whose records one job checks.
KEPT_DIFFERENCES = 1000
_NOT_REPAIRED = "not repaired: it still differs after the write, as when a trigger or a policy skips or changes that"


# The stages: the records that belong to no one key, each key's records, and the rows. Derived tables come after those.
WHOLE_RECORDS, KEY_RECORDS, _ROWS = range(3)


@dataclass(frozen=True)
class Job:
    projector: str
    chunk: chunks.Chunk
    repair: bool = False
    rollup: str | None = None  # A rollup to check instead of the chunk.
    stage: int = _ROWS  # A repair must finish each stage before the next, which relies on it.
    span: Span | None = None  # The source rows of a derived table to check instead of the chunk.


class ColumnDifference(TypedDict):
    stored: Any
    expected: Any


class Difference(TypedDict):
    projector: str
    ordering_key: str | None
    kind: Literal["missing", "extra", "changed", "failed", "parked", "record"]
    table: NotRequired[str]
    key: NotRequired[dict[str, Any]]
    columns: NotRequired[dict[str, ColumnDifference]]
    error: NotRequired[str]


@dataclass
class VerifyReport:
    """`differences` has an item for each row or record that differs, and for each key that cannot be folded."""

    keys: int
    differing: int
    repaired: int
    differences: list[Difference]
    cut: bool  # Whether some are left out of `differences`.

    @classmethod
    def empty(cls) -> "VerifyReport":
        return cls(0, 0, 0, [], cut=False)


def plan(service: Service, names: Collection[str] = (), key: str | None = None, repair: bool = False) -> list[Job]:
    only = None if key is None else [chunks.of_key(aliases.resolved(service.database, key))]
    jobs = [] if names else _plan_records(service, key, repair)
    stages = count(_ROWS + 1)
    for writer in service.registry.writers(names):
        is_chosen, stage = not names or writer.name in names, _ROWS
        if isinstance(writer, Derived):
            stage, chunk = next(stages), only[0] if only else chunks.ALL_KEYS
            spans = _spans(service, writer, chunk[0] if only else None) if is_chosen else []
            jobs += [Job(writer.name, chunk, repair, stage=stage, span=span) for span in spans]
        elif is_chosen:
            own = only or chunks.plan(service.database, writer, service.batch_size(writer))
            jobs += [Job(writer.name, chunk, repair) for chunk in own]
        for rollup in service.registry.rollups_of(writer):
            if rollup.name in names or (is_chosen and not only):
                jobs.append(Job(writer.name, chunks.of_key(""), repair, rollup.name, stage))
    return jobs


def _spans(service: Service, derived: Derived, key: str | None) -> list[Span]:
    if key is None:
        return sources.spans(service.database, derived, checking.SPAN_ROWS)
    return [Span(owners=list(owners))] if (owners := derived.table.owners_in([key])) else []


def _plan_records(service: Service, key: str | None, repair: bool) -> list[Job]:
    if key is not None:
        keys = aliases.of_person(service.database, key)
        return [Job(audit.NAME, chunks.of_key(one), repair, stage=KEY_RECORDS) for one in keys]
    of_journal = chunks.cut(service.database, *chunks.ALL_KEYS, _CHUNK)
    own = (Job(audit.NAME, one, repair, stage=KEY_RECORDS) for one in of_journal)
    return [Job(audit.NAME, chunks.ALL_KEYS, repair, stage=WHOLE_RECORDS), *own]


def check_records(service: Service, job: Job) -> VerifyReport:
    report, is_global = VerifyReport.empty(), job.stage == WHOLE_RECORDS
    for fault in (
        journal_checks.check(service, repair=job.repair)
        if is_global
        else key_records.check(service, audit.keys_between(service.database, *job.chunk), repair=job.repair)
    ):
        report.differing += 1
        report.repaired += fault.mended
        if not (is_global and report.differing > KEPT_DIFFERENCES):
            item = Difference(projector=audit.NAME, ordering_key=fault.key, kind="record", error=fault.text)
            report.differences.append(item)
    report.cut = len(report.differences) < report.differing
    return report


def check(service: Service, job: Job) -> VerifyReport:
    if job.stage < _ROWS:
        return check_records(service, job)
    if (report := _check_rows(service, job)).repaired:  # PostgreSQL does not say when a trigger undoes a write.
        left = set(map(_row_of, _check_rows(service, replace(job, repair=False)).differences))
        for one in report.differences:
            if "table" in one and _row_of(one) in left:
                one["error"] = _NOT_REPAIRED
                report.repaired -= 1
    return report


def _row_of(difference: Difference) -> tuple[Any, ...]:
    return difference.get("table"), difference["ordering_key"], *difference.get("key", {}).values()


def _check_rows(service: Service, job: Job) -> VerifyReport:
    if job.rollup:
        changes = (rollups.mend if job.repair else rollups.differences)(service, service.registry.rollups[job.rollup])
        found = [one | {"ordering_key": None} for one in described(job.projector, reconcile.Outcome(changes))]
        return VerifyReport(0, len(found), len(found) if job.repair else 0, found, cut=False)
    if job.span:
        return check_derived(service, service.registry.derived[job.projector], job.span, repair=job.repair)
    projector, report = service.registry.projector(job.projector), VerifyReport.empty()
    watchdog = Watchdog(service, projector)
    with watchdog.running(0):
        for keys in chunks.keys_in(service.database, projector, job.chunk):
            outcome = reconcile.reconcile(service, projector, keys, watchdog, repair=job.repair)
            report.keys += len(keys)
            report.repaired += len(outcome.changes) if job.repair else 0
            report.differences += described(projector.name, outcome)
    report.differing = len(report.differences)
    return report


def check_derived(service: Service, derived: Derived, span: Span, *, repair: bool) -> VerifyReport:
    report = VerifyReport.empty()
    if repair:  # Repairing the inputs leaves work owed, and the comparison skips rows that are owed.
        sink.catch_up(service, derived)
    for source_keys in checking.pages(service.database, derived, span):
        with service.database.transaction(snapshot=True) as tx:
            checked = checking.compare(service, tx, derived, source_keys)
        changes = [change for own in checked.changes.values() for change in own]
        if repair and (changes or checked.failures):
            sink.recompute(service, derived, [*checked.changes, *checked.failures])
        report.keys += checked.count
        report.repaired += len(changes) if repair else 0
        report.differences += described(derived.name, reconcile.Outcome(changes))
        for key, failure in checked.failures.items():
            error = f"the row {key_text(key)} of {derived.source.name}: {failure.error}"
            report.differences.append(
                Difference(projector=derived.name, ordering_key=failure.ordering_key, kind="failed", error=error)
            )
    report.differing = len(report.differences)
    return report


def verify(
    service: Service,
    projectors: Collection[str] = (),
    key: str | None = None,
    repair: bool = False,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> VerifyReport:
    """Run every job in this process, and keep only the first differences. Progress is counted in jobs."""
    jobs, kept = plan(service, projectors, key, repair), list[Difference]()

    def reports() -> Iterator[VerifyReport]:
        for done, job in enumerate(jobs):
            on_progress(done, len(jobs))
            yield check(service, job)

    total = summed(
        service, jobs, reports(), lambda one: kept.extend(one.differences[: KEPT_DIFFERENCES - len(kept)]), key
    )
    total.differences, total.cut = kept, len(kept) < total.differing
    return total


def summed(
    service: Service,
    jobs: list[Job],
    reports: Iterable[VerifyReport],
    each: Callable[[VerifyReport], object],
    key: str | None,
) -> VerifyReport:
    """Add up the jobs' reports, record any repair as an action, and update the drift of what the jobs covered."""
    total, left = VerifyReport.empty(), Counter[str]()
    names = sorted({job.projector for job in jobs if job.repair})
    record = actions.recording(service, "repair", projectors=[one for one in names if one != audit.NAME], key=key)
    with record if names else nullcontext(Entry()) as entry:
        for job, report in zip(jobs, reports, strict=True):
            each(report)
            total.keys += report.keys
            total.differing += report.differing
            total.repaired += report.repaired
            total.cut |= report.cut
            if not job.rollup:  # A rollup that differs is marked as unfilled instead.
                left[job.projector] += report.differing - report.repaired
        entry.count(total)
        if unrepaired := total.differing - total.repaired:
            entry.fail(f"{counted(unrepaired, 'difference')} could not be repaired")
    for name, rows in left.items():
        if names or not rows:
            _settle_drift(service, name, key, rows)
    return total


def _settle_drift(service: Service, name: str, key: str | None, rows: int) -> None:
    """Replace the recorded drift of one person, or of all. A failure is only logged, so a replica can still verify."""
    try:
        with service.database.transaction() as tx:
            drift.clear(tx, name, None if key is None else aliases.of_person(tx, key))
            drift.record(tx, name, {key: rows})
    except (Problem, Unwritable) as error:
        log.warning("the drift of %s stays in health, because it cannot be updated from here: %s", name, error)


def described(name: str, outcome: reconcile.Outcome) -> Iterator[Difference]:
    def item(kind: str, key: str, /, **more: Any) -> Difference:
        return cast(Difference, {"projector": name, "ordering_key": key, "kind": kind, **more})

    for change in outcome.changes:
        kind = "missing" if change.before is None else "extra" if change.after is None else "changed"
        key = dict(zip((table := change.table).key, table.shown_key(change.key), strict=True))
        yield item(kind, table.shown_ordering_key(change.key), table=table.name, key=key, columns=_columns(change))
    for failure in outcome.failures:
        yield item("failed", failure.ordering_key, error=f"position {failure.position}: {failure.error}")
    for skipped in outcome.skipped:
        yield item("parked", skipped, error="its last refold failed; see `projections dlq list`")


def _columns(change: Change) -> dict[str, ColumnDifference]:
    types, found = {column.name: column for column in change.table.columns}, dict[str, ColumnDifference]()
    for name, stored, expected in change.columns() if change.before is not None and change.after is not None else ():
        is_held = types[name].holds(expected)
        if name in change.table.personal:
            stored, expected = (None if value is None else MASK for value in (stored, expected))
        if not is_held:
            expected = f"{expected!r}, which a column of {types[name]} cannot give back; correct the fold"
        found[name] = {"stored": stored, "expected": expected}
    return found
