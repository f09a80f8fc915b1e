"""Verify: check the engine's records, refold, and report. All on request, and a small rotating sample all the time."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from models.events.masking import MASK
from models.plurals import counted
from models.projection.changes import Change
from models.projection.columns import key_text
from models.projection.derived import Derived
from models.projection.projector import Projector
from models.projection.row import Table
from tasks.audit import actions
from tasks.audit.entries import Entry
from tasks.db.errors import Problem, Unwritable
from tasks.derived import checking, records, sink, sources
from tasks.derived.sources import Span
from tasks.journal import aliases, audit, damage, entries, segments
from tasks.operations import key_records
from tasks.projection import drift, projector_state, reconcile, rollups
from tasks.projection.fold_watchdog import Watchdog, idle_limit
from tasks.refold import chunks, rebuild_jobs, whole_records
from tasks.runtime.service import Service

log = logging.getLogger(__name__)

SAMPLE_EVENTS = 2000
_CHUNK = 5000  # Events whose records one job checks.
_MOST_EVENTS_FOR_GAPS = 100_000  # Checking the gaps reads the whole journal, so the sample skips that in a longer one.
KEPT_DIFFERENCES = 1000
_NOT_REPAIRED = "not repaired: it still differs after the write, as when a trigger or a policy skips or changes that"


# The stages: the records that belong to no one key, each key's records, and the rows. Derived tables come after those.
_WHOLE_RECORDS, _KEY_RECORDS, _ROWS = range(3)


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
        return [Job(audit.NAME, chunks.of_key(one), repair, stage=_KEY_RECORDS) for one in keys]
    of_journal = chunks.cut(service.database, *chunks.ALL_KEYS, _CHUNK)
    own = (Job(audit.NAME, one, repair, stage=_KEY_RECORDS) for one in of_journal)
    return [Job(audit.NAME, chunks.ALL_KEYS, repair, stage=_WHOLE_RECORDS), *own]


def _check_records(service: Service, job: Job) -> VerifyReport:
    report, is_global = VerifyReport.empty(), job.stage == _WHOLE_RECORDS
    for fault in (
        whole_records.check(service, repair=job.repair)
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
        return _check_records(service, job)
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
        return _check_derived(service, service.registry.derived[job.projector], job.span, repair=job.repair)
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


def _check_derived(service: Service, derived: Derived, span: Span, *, repair: bool) -> VerifyReport:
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


def verify_sample(service: Service, projector: Projector) -> None:
    """Verify the projector's next chunk of keys. Only one sample runs per projector, so samples cannot pile up."""
    with service.with_short_lock_timeout().exclusively(
        name := f"sample {projector.name}", idle=idle_limit(service, projector)
    ) as alone:
        if alone and not any(one["projector"] == projector.name for one in rebuild_jobs.progress(alone.database)):
            _verify_next_chunk(alone, projector, name)


def _verify_next_chunk(service: Service, projector: Projector, lock: str) -> None:
    database = service.database
    if (state := projector_state.of(database, projector.name)).rebuild_owed or not state.version:
        return
    chunk = chunks.following(database, projector, state.verified_up_to, SAMPLE_EVENTS)
    outcomes = reconcile.in_background(
        service, projector, lock, chunks.keys_in(database, projector, chunk), repair=False
    )
    projector_state.move_sample(database, projector, chunk[1])  # Last, so a crash is isolated in the same chunk.
    if starts_a_round := chunk == chunks.following(database, projector, "", SAMPLE_EVENTS):
        _verify_rollups(service, projector)
    _verify_records(service, projector, chunk, starts_a_round)
    _verify_derived(service, projector, chunk, starts_a_round)
    drifted = [change.ordering_key for outcome in outcomes for change in outcome.changes]
    failures = [failure for outcome in outcomes for failure in outcome.failures]
    damage.note(database, (one.error for one in failures))
    drifted += [one.ordering_key for one in failures if not segments.named_in(one.error)]  # Health lists damage.
    if drifted:
        drift.record(database, projector.name, Counter(drifted))
        log.error("%s differs from the journal; run `projections verify %s`", projector.name, projector.name)


def _verify_records(service: Service, projector: Projector, chunk: chunks.Chunk, starts_a_round: bool) -> None:
    """Check the engine's records of the chunk, if this is the first projector that has rows for its kind of key."""
    with_rows, jobs = service.registry.with_rows(), []
    if projector is next(one for one in with_rows if one.owns(chunk[0])):
        jobs.append(Job(audit.NAME, chunk, stage=_KEY_RECORDS))
    if starts_a_round and projector is with_rows[0] and entries.head(service.database) <= _MOST_EVENTS_FOR_GAPS:
        jobs.append(Job(audit.NAME, chunks.ALL_KEYS, stage=_WHOLE_RECORDS))
    found = (one for job in jobs for one in _check_records(service, job).differences)
    if wrong := Counter(one["ordering_key"] for one in found if not segments.named_in(one["error"])):
        drift.record(service.database, audit.NAME, wrong)
        log.error("the engine's records differ from the journal's events; run `projections verify`")


def _root_of(table: Table) -> Table:
    return _root_of(table.source) if table.source else table


def _verify_derived(service: Service, projector: Projector, chunk: chunks.Chunk, starts_a_round: bool) -> None:
    """Check the chunk's keys in the projector's derived tables. A table with no owner is checked once a round."""
    database = service.database
    tables = [one for one in service.registry.derived.values() if _root_of(one.source) in projector.tables]
    keys = [key for own in chunks.keys_in(database, projector, chunk) for key in own] if tables else []
    for derived in tables:
        name, record = derived.name, records.of(database, derived.name)
        if records.why_fenced(service, derived, record) or not (record and record.filled):
            continue
        span = Span(owners=list(derived.table.owners_in(keys))) if derived.table.is_owned else Span()
        if not (span.owners or starts_a_round):
            continue
        found = _check_derived(service, derived, span, repair=False).differences
        # A row that fails is reported as a dead letter, not as drift.
        if wrong := Counter(one["ordering_key"] for one in found if one["kind"] != "failed"):
            drift.record(database, name, wrong)
            log.error("%s differs from its inputs; run `projections verify %s`", name, name)
        if starts_a_round:
            _verify_rollups(service, derived)


def _verify_rollups(service: Service, projector: Projector | Derived) -> None:
    """Check the projector's rollups. This reads each rollup whole, so it runs once per round through the keys."""
    unfilled = rollups.unfilled(service, service.database)
    for rollup in service.registry.rollups_of(projector):
        ready = rollup.name not in unfilled and rollups.is_deployed(service, service.database, rollup)
        if ready and rollups.differences(service, rollup):
            rollups.mark_unfilled(service.database, rollup)
            log.error("%s differs from %s; run `projections verify %s`", rollup.name, rollup.source.name, rollup.name)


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
