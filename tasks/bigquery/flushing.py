"""The flush: the tables take turns until nothing is due."""

import secrets
from collections.abc import Callable
from functools import partial

from models.exports import Export
from tasks.bigquery import claims, erasure, flags, switch, turns, upkeep
from tasks.bigquery.changes import ANALYTICS
from tasks.bigquery.rota import Flushed, go_round
from tasks.database import Transaction
from tasks.service import Service
from tasks.work import BIGQUERY_QUEUE, SLICE_SECONDS, Work, project_lane

TASK = "projections.bq_flush"
_TIMEOUTS_BETWEEN_CHECKS = 6
_TIMEOUTS_IN_A_SLICE = 3

_NEXT_DUE = """
    SELECT extract(epoch FROM min(due_at) - now())::float FROM (
        SELECT due_at FROM projection_engine.bq_tables UNION ALL SELECT due_at FROM projection_engine.bq_erasures
    ) waits WHERE due_at > now()
"""
_LANES_BEHIND = """
    SELECT lane FROM projection_engine.checkpoints, projection_engine.head
    WHERE projector = %s AND checkpoints.position < head.position
"""


def flush_in_worker(service: Service, worker: str) -> int:
    """One slice, in one of the worker's processes at a time: a BigQuery that hangs must not take them all."""
    if not service.settings.bq_sync_enabled or (flushed := flush_slice(service, worker)) is None:
        return 0
    # Whoever appends or sweeps may not have been told about the sync, and then does not wake its projector.
    work = [project_lane(ANALYTICS, lane) for lane in service.database.values(_LANES_BEHIND, [ANALYTICS])]
    if flushed.more:  # One to go on, and one to bring in another worker.
        work += [Work(TASK, BIGQUERY_QUEUE, merge=f"bigquery {number}") for number in (1, 2)]
    elif (wait := service.database.value(_NEXT_DUE)) and wait < service.settings.bq_sync_interval_seconds:
        work.append(Work(TASK, BIGQUERY_QUEUE, merge="bigquery later", delay=wait))
    service.wake(work)
    return flushed.rows


def flush_slice(service: Service, worker: str | None = None) -> Flushed | None:
    """None if that worker is flushing already. The guard only holds locks, and the server ends it if we freeze."""
    claim = secrets.randbits(63)
    idle = service.settings.frozen_after_seconds + _TIMEOUTS_BETWEEN_CHECKS * service.settings.bq_sync_timeout_seconds
    with service.database.transaction(idle=idle) as guard:
        if worker is not None and not guard.claim(f"bigquery worker {worker}"):
            return None
        claims.hold(guard, claim)
        switch.switch_on(service, only_new=True)
        claims.recover(service.database)
        return _flush(service, guard, claim)


def _flush(service: Service, guard: Transaction, claim: int) -> Flushed:
    check_claim = partial(guard.run, "SELECT")
    tables = [partial(_table_turn, service, one, claim, check_claim) for one in service.registry.exports.values()]

    def erasures() -> int | None:
        return 0 if erasure.delete_next(service, guard, check_claim) else None

    longest = SLICE_SECONDS + _TIMEOUTS_IN_A_SLICE * service.settings.bq_sync_timeout_seconds
    flushed = go_round([*tables, erasures], SLICE_SECONDS, longest)
    flushed.more |= upkeep.tidy(service)
    return flushed


def _table_turn(service: Service, export: Export, claim: int, check_claim: Callable[[], object]) -> int | None:
    rows = turns.take_turn(service, export, claim, check_claim)
    return (rows or 0) if flags.set_flags(service.database, export) else rows
