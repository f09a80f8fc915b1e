"""Checks on the engine's upkeep: erasures that have not finished, notices, and the size of each of its tables."""

from collections import Counter

from models.plurals import counted
from tasks.ingest import notices
from tasks.journal import tombstones
from tasks.operations import pending_erasures
from tasks.projection.counters import OTHER
from tasks.runtime.extension import Finding, Holder, Report
from tasks.runtime.service import Service
from tasks.runtime.waiting import Waiting
from tasks.runtime.wakeups import MAINTENANCE_QUEUE

# From the statistics, because the functions that measure a table wait for locks on it.
_TABLE_BYTES = """
    SELECT own.relname, sum(part.relpages) * current_setting('block_size')::bigint
    FROM pg_class own JOIN pg_class part ON part.oid = ANY(
        ARRAY[own.oid, own.reltoastrelid] || ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = own.oid)
    ) WHERE own.relnamespace = 'projection_engine'::regnamespace AND own.relkind = 'r' GROUP BY 1 ORDER BY 1
"""


def erasures(service: Service) -> Report:
    unfinished, pending = (
        Waiting.read(service.database, tombstones.UNFINISHED_SINCE),
        tombstones.pending(service.database),
    )
    findings, held_up = unfinished.findings(service.timing, "the erasure of users", MAINTENANCE_QUEUE), set[str]()
    if unfinished.count and not findings:
        left = f"{counted(unfinished.count, 'erasure')} not complete: events or rows are left"
        findings.append(Finding("healthy", left))
    holders = pending_erasures.holders(service, pending)
    if last := pending.keys() - {key for one in holders for key in one.keys}:
        cause = f"only the last step is left, which needs Redis, beat and a worker of the queue {MAINTENANCE_QUEUE}"
        holders.append(Holder(last, cause, by_itself=True))
    for one in holders:
        held_up.update(() if one.by_itself else one.keys)
        is_stalled = not one.by_itself and max(map(pending.__getitem__, one.keys)) >= service.timing.work_stalled
        text = f"{counted(len(one.keys), 'erasure')} not complete: {one.cause}"
        findings.append(Finding.because("degraded" if is_stalled else "healthy", text, one.error))
    return Report(findings, samples=[("unfinished_erasures", (), unfinished.count + len(held_up))])


def notice_counts(service: Service) -> Report:
    counts = Counter[tuple[str, str]]()
    for one in notices.latest(service.database):
        counts[one["event_type"] if one["event_type"] in service.registry.event_types else OTHER, one["kind"]] += one[
            "count"
        ]
    return Report(samples=[("noticed_events", labels, count) for labels, count in sorted(counts.items())])


def table_sizes(service: Service) -> Report:
    return Report(samples=[("table_bytes", (table,), size) for table, size in service.database.rows(_TABLE_BYTES)])
