"""The flush: the tables take turns until nothing is due."""

import secrets
from contextlib import nullcontext
from functools import partial

from models.projection.exports import Export
from tasks.bigquery import claims, deleting, maintenance, switch, synced_flags, table_turn
from tasks.bigquery.journal_export import ANALYTICS
from tasks.bigquery.round_robin import Flushed, go_round
from tasks.bigquery.settings import BIGQUERY_QUEUE, settings_of
from tasks.journal.entries import HEAD
from tasks.runtime.service import Service
from tasks.runtime.wakeups import Work, project_lane

TASK = "projections.bq_flush"
_TIMEOUTS_BETWEEN_CHECKS = 6
_TIMEOUTS_IN_A_SLICE = 3

_NEXT_DUE = """
    SELECT extract(epoch FROM min(due_at) - now())::float FROM (
        SELECT due_at FROM projection_engine.bq_tables UNION ALL SELECT due_at FROM projection_engine.bq_erasures
    ) waits WHERE due_at > now()
"""
_LANES_BEHIND = f"SELECT lane FROM projection_engine.checkpoints WHERE projector = %s AND position < {HEAD}"


def flush_in_worker(service: Service, worker: str) -> int:
    """Flush for one time slice, in only one process per worker, so that a hanging BigQuery cannot occupy them all."""
    if not settings_of(service).bq_sync_enabled or (flushed := flush_slice(service, worker)) is None:
        return 0
    # An appender or beat whose settings lack the sync does not wake the analytics projector, so the flush does.
    work = [project_lane(ANALYTICS, lane) for lane in service.database.values(_LANES_BEHIND, [ANALYTICS])]
    if flushed.more:  # One task continues here, and the other lets a second worker join.
        work += [Work(TASK, BIGQUERY_QUEUE, merge=f"bigquery {number}") for number in (1, 2)]
    elif (wait := service.database.value(_NEXT_DUE)) and wait < settings_of(service).bq_sync_interval_seconds:
        work.append(Work(TASK, BIGQUERY_QUEUE, merge="bigquery later", delay=wait))
    service.wake(work)
    return flushed.rows


def flush_slice(service: Service, worker: str | None = None) -> Flushed | None:
    """None if this worker is already flushing. Its threads share the one connection that holds its locks."""
    claim = secrets.randbits(63)
    pause = (
        service.settings.frozen_after_seconds + _TIMEOUTS_BETWEEN_CHECKS * settings_of(service).bq_sync_timeout_seconds
    )
    with service.exclusively(claims.lock_name(claim), pause=pause) as alone:
        assert alone, "no other flush has this random claim"
        with nullcontext(alone) if worker is None else alone.exclusively(f"bigquery worker {worker}") as free:
            return _flush(alone, claim) if free else None


def _flush(service: Service, claim: int) -> Flushed:
    switch.switch_on(service, only_new=True)
    claims.recover(service.database)
    tables = [partial(_table_turn, service, one, claim) for one in service.registry.exports.values()]

    def erasures() -> int | None:
        return 0 if deleting.delete_due(service) else None

    timing = service.timing
    longest = timing.task_slice + _TIMEOUTS_IN_A_SLICE * settings_of(service).bq_sync_timeout_seconds
    flushed = go_round([*tables, erasures], timing.task_slice, longest, timing.bigquery_stuck)
    flushed.more |= maintenance.tidy(service)
    return flushed


def _table_turn(service: Service, export: Export, claim: int) -> int | None:
    rows = table_turn.take_turn(service, export, claim)
    return (rows or 0) if synced_flags.set_flags(service.database, export) else rows
