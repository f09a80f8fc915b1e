"""Verify: refold and report. All of a projector on request, and a small rotating sample all the time."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from models.folding import Change
from models.projector import Projector
from models.row import Column
from tasks import chunks, rebuilds, refold
from tasks.names import key_of_user
from tasks.service import Service
from tasks.watch import Watch

log = logging.getLogger(__name__)

SAMPLE_EVENTS = 2000
KEPT_DIFFERENCES = 1000

_SAMPLED_UP_TO = "SELECT verified_up_to FROM projection_engine.projectors WHERE name = %s"
_MOVE_SAMPLE = "UPDATE projection_engine.projectors SET verified_up_to = %s WHERE name = %s"
_RAISE_DRIFT = "UPDATE projection_engine.projectors SET drift = greatest(drift, %s) WHERE name = %s"
_SET_DRIFT = "UPDATE projection_engine.projectors SET drift = %s WHERE name = %s"


@dataclass(frozen=True)
class Job:
    projector: str
    chunk: chunks.Chunk
    repair: bool = False


@dataclass
class Report:
    """`differences` has an item for each row that differs and for each key that cannot be folded."""

    keys: int = 0
    differing: int = 0
    repaired: int = 0
    differences: list[dict[str, Any]] = field(default_factory=list)


def plan(service: Service, names: Collection[str] = (), user_id: str | None = None, repair: bool = False) -> list[Job]:
    only = None if user_id is None else [chunks.of_key(key_of_user(user_id))]
    return [
        Job(projector.name, chunk, repair)
        for projector in service.registry.with_rows(names)
        for chunk in only or chunks.plan(service.database, projector, service.batch_size(projector))
    ]


def check(service: Service, job: Job) -> Report:
    projector, report = service.registry.projector(job.projector), Report()
    watch = Watch(service, projector)
    with watch.running(0):
        for keys in chunks.keys_in(service.database, projector, job.chunk):
            outcome = refold.refold(service, service.database, projector, keys, watch, mend=job.repair)
            report.keys += len(keys)
            report.repaired += len(outcome.changes) if job.repair else 0
            report.differences += _described(projector, outcome)
    report.differing = len(report.differences)
    return report


def verify(
    service: Service, projectors: Collection[str] = (), user_id: str | None = None, repair: bool = False
) -> Report:
    """In this process, keeping only the first differences."""
    jobs, kept = plan(service, projectors, user_id, repair), list[dict[str, Any]]()
    reports = (check(service, job) for job in jobs)
    total = summed(service, jobs, reports, lambda one: kept.extend(one.differences[: KEPT_DIFFERENCES - len(kept)]))
    total.differences = kept
    return total


def summed(service: Service, jobs: list[Job], reports: Iterable[Report], each: Callable[[Report], object]) -> Report:
    """The counts over all jobs. What is left differing is recorded as each projector's drift."""
    total, drift = Report(), {job.projector: 0 for job in jobs}
    for job, report in zip(jobs, reports, strict=True):
        each(report)
        total.keys += report.keys
        total.differing += report.differing
        total.repaired += report.repaired
        drift[job.projector] += report.differing - report.repaired
    one_key = all(job.chunk == chunks.of_key(job.chunk[0]) for job in jobs)
    for name, rows in drift.items():
        service.database.run(_RAISE_DRIFT if one_key else _SET_DRIFT, [rows, name])
    return total


def verify_sample(service: Service, projector: Projector) -> None:
    database = service.database
    if any(rebuild["projector"] == projector.name for rebuild in rebuilds.progress(database)):
        return
    chunk = chunks.following(database, projector, database.value(_SAMPLED_UP_TO, [projector.name]) or "", SAMPLE_EVENTS)
    database.run(_MOVE_SAMPLE, [chunk[1], projector.name])  # First, so that a fold that dies is not met for ever.
    if drifted := [one for one in check(service, Job(projector.name, chunk)).differences if one["kind"] != "parked"]:
        database.run(_RAISE_DRIFT, [len(drifted), projector.name])
        log.error(
            "%s differs from the journal for %r; run `projections verify`", projector.name, drifted[0]["ordering_key"]
        )


def _described(projector: Projector, outcome: refold.Outcome) -> Iterator[dict[str, Any]]:
    def item(kind: str, key: str, /, **more: Any) -> dict[str, Any]:
        return {"projector": projector.name, "ordering_key": key, "kind": kind, **more}

    for change in outcome.changes:
        kind = "missing" if change.before is None else "extra" if change.after is None else "changed"
        key = dict(zip(change.table.key, change.key, strict=True))
        yield item(kind, change.ordering_key, table=change.table.name, key=key, columns=_columns(change))
    for failure in outcome.failures:
        yield item("failed", failure.ordering_key, error=f"position {failure.position}: {failure.error}")
    for skipped in outcome.skipped:
        yield item("parked", skipped, error="its last refold failed; see `projections dlq list`")


def _columns(change: Change) -> dict[str, dict[str, Any]]:
    if change.before is None or change.after is None:
        return {}
    types = {column.name: column for column in change.table.columns}
    return {
        name: {
            "stored": stored,
            "expected": expected if types[name].holds(expected) else _misfit(types[name], expected),
        }
        for name, stored, expected in change.columns()
    }


def _misfit(column: Column, value: Any) -> str:
    return f"{value!r}, which a column of {column} cannot give back; mend the fold"
