"""Checks on the engine's upkeep: erasures that have not finished, notices, gaps, and the size of its tables."""

from collections import Counter

from models.quantities import counted
from tasks.ingest import notices, quarantine
from tasks.journal import gaps, tombstones
from tasks.operations import pending_erasures, retention
from tasks.projection.counters import OTHER
from tasks.runtime.extension import Finding, Holder, Report, Sample, Verdict
from tasks.runtime.service import Service
from tasks.runtime.waiting import Waiting
from tasks.runtime.wakeups import MAINTENANCE_QUEUE

# Sizes come from the planner's statistics, because pg_total_relation_size() waits for locks on the table.
_TABLE_BYTES = """
    SELECT own.relname, sum(part.relpages) * current_setting('block_size')::bigint
    FROM pg_class own JOIN pg_class part ON part.oid = ANY(
        ARRAY[own.oid, own.reltoastrelid] || ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = own.oid)
    ) WHERE own.relnamespace = 'projection_engine'::regnamespace AND own.relkind = 'r' GROUP BY 1 ORDER BY 1
"""


def erasures(service: Service) -> Report:
    unfinished = Waiting.read(service.database, tombstones.UNFINISHED_SINCE)
    pending = tombstones.pending(service.database)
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
    if (held := Waiting.read(service.database, quarantine.HELD_SINCE)).count:
        text = (
            f"{counted(held.count, 'message')} held for up to {held.seconds:,.0f} s, of inactive people who came back"
        )
        verdict: Verdict = "degraded" if held.seconds >= service.timing.work_stalled else "healthy"
        findings.append(Finding(verdict, f"{text}; beat appends them once their erasure is complete"))
    findings += retention.findings(service)
    return Report(findings, samples=[("unfinished_erasures", (), unfinished.count + len(held_up))])


def totals(service: Service) -> Report:
    database, noticed = service.database, Counter[tuple[str, str]]()
    for one in notices.latest(database):
        event_type = one["event_type"] if one["event_type"] in service.registry.event_types else OTHER
        noticed[event_type, one["kind"]] += one["count"]
    old = gaps.count(database, service.settings.gap_grace_seconds)
    samples: list[Sample] = [("gaps", (), gaps.count(database, 0)), ("old_gaps", (), old)]
    samples += (("noticed_events", labels, count) for labels, count in sorted(noticed.items()))
    samples += (("table_bytes", (table,), size) for table, size in database.rows(_TABLE_BYTES))
    note = Finding("healthy", f"{counted(old, 'old gap')} in the sources' versions; see `projections gaps`")
    return Report([note] if old else [], samples=samples)
