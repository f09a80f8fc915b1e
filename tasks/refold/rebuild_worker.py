"""Doing the work of a rebuild. Its chunks wait in a table, so any worker can resume it after a crash."""

from dataclasses import dataclass
from datetime import datetime
from time import monotonic

from models.projection.projector import Projector
from tasks.db import arrays
from tasks.projection import checkpoints, parked_keys, projector_state, reconcile, rollups
from tasks.projection.fold_watchdog import idle_limit
from tasks.refold import chunks, rebuild_jobs, retries
from tasks.runtime.service import Service
from tasks.runtime.wakeups import rebuild_chunks

_SLICE_SECONDS = 0.03  # Short, because new events wait for the same workers.

_RUNNING = """
    SELECT id, ordering_key, from_position, batch_size, chunks, started_at FROM projection_engine.rebuilds
    WHERE id = %s AND projector = %s AND state = 'running'
"""
_PLAN = """
    INSERT INTO projection_engine.rebuild_chunks (rebuild_id, first_key, end_key, number)
    SELECT %(id)s, * FROM unnest(%(firsts)s::text[], %(ends)s::text[]) WITH ORDINALITY;
    UPDATE projection_engine.rebuilds SET chunks = cardinality(%(firsts)s::text[]), rows_changed = %(mended)s
    WHERE id = %(id)s
"""
# Each chain of tasks holds at most one chunk, so at least one of these chunks is free.
_NEXT = """
    SELECT number FROM projection_engine.rebuild_chunks WHERE rebuild_id = %(id)s
    ORDER BY number LIMIT (SELECT parallelism FROM projection_engine.rebuilds WHERE id = %(id)s)
"""
_CHUNK = "SELECT first_key, end_key FROM projection_engine.rebuild_chunks WHERE rebuild_id = %s AND number = %s"
# The rebuild fails at MAX_PARKED_KEYS, since it would only go on to park every key.
_DONE = """
    WITH done AS (
        DELETE FROM projection_engine.rebuild_chunks WHERE rebuild_id = %(id)s AND number = %(number)s RETURNING 1
    )
    UPDATE projection_engine.rebuilds
    SET chunks_done = chunks_done + 1, keys = keys + %(keys)s, keys_failed = keys_failed + %(failed)s,
        rows_changed = rows_changed + %(changed)s
    FROM done WHERE id = %(id)s;
    UPDATE projection_engine.rebuilds
    SET state = CASE WHEN %(past_cap)s THEN 'failed' ELSE 'done' END, finished_at = clock_timestamp()
    WHERE id = %(id)s AND state = 'running' AND (chunks_done = chunks OR %(past_cap)s)
    RETURNING state = 'done' AND ordering_key IS NULL AND from_position = 0
"""


@dataclass(frozen=True)
class _Rebuild:
    id: int
    ordering_key: str | None
    from_position: int
    batch_size: int
    chunks: int | None
    started_at: datetime


def run(service: Service, projector: Projector, rebuild_id: int, chain: int) -> None:
    """Refold chunks for a moment, and then queue the next task of this chain.

    A rebuild has `parallelism` numbered chains. If a chain is started twice, one copy ends at its lock.
    """
    slice_ends = monotonic() + _SLICE_SECONDS
    with service.with_short_lock_timeout().exclusively(
        f"rebuild {rebuild_id} {chain}", idle=idle_limit(service, projector)
    ) as alone:
        while (more := alone and _step(alone, projector, rebuild_id, chain)) and monotonic() < slice_ends:
            pass
    if more:
        service.wake([rebuild_chunks(projector.name, rebuild_id, chain)])


def _step(service: Service, projector: Projector, rebuild_id: int, chain: int) -> bool:
    if (found := service.database.row(_RUNNING, [rebuild_id, projector.name])) is None:
        return False
    rebuild = _Rebuild(*found)
    if rebuild.chunks is None:
        if chain == 0:
            _plan(service, projector, rebuild)
        return chain == 0
    for number in service.database.values(_NEXT, {"id": rebuild.id}):
        with service.exclusively(name := f"rebuild {rebuild.id} chunk {number}") as free:
            if free:
                if chunk := service.database.row(_CHUNK, [rebuild.id, number]):
                    _refold_chunk(service, projector, rebuild, name, number, chunk)
                return True
    return False


def _plan(service: Service, projector: Projector, rebuild: _Rebuild) -> None:
    """Rollups can be mended first, since their triggers follow whatever the rebuild then changes."""
    mended = 0 if rebuild.ordering_key else rollups.mend_all(service, projector)
    with service.database.transaction() as tx:
        key = rebuild.ordering_key
        firsts, ends = arrays.columns([chunks.of_key(key)] if key else chunks.plan(tx, projector, rebuild.batch_size))
        tx.run(_PLAN, {"id": rebuild.id, "firsts": firsts, "ends": ends, "mended": mended})
        service.wake_after(tx, *rebuild_jobs.first_tasks(rebuild_jobs.progress(tx, [rebuild.id])[0])[1:])


def _refold_chunk(
    service: Service, projector: Projector, rebuild: _Rebuild, name: str, number: int, chunk: chunks.Chunk
) -> None:
    """Keys that were parked before the rebuild began are tried again, since it may be running the fix."""
    database = service.database
    stuck = parked_keys.failed_before(database, projector, chunk, rebuild.started_at)
    retried = [retries.attempt(service, projector, key) for key in stuck]
    groups = list(chunks.keys_in(database, projector, chunk, rebuild.from_position))
    outcomes = reconcile.in_background(service, projector, name, groups, repair=True)
    keys = {key for group in groups for key in group}
    failed = {failure.ordering_key for outcome in outcomes for failure in outcome.failures}
    counts = {
        "keys": len(keys),
        "failed": len(failed | keys.intersection(checkpoints.parked_keys(database, projector))),
        "changed": sum(one.rows_changed for one in retried) + sum(len(one.changes) for one in outcomes),
        "past_cap": any(outcome.past_cap for outcome in outcomes),
    }
    with database.transaction(lock_wait=service.timing.database.lock_wait) as tx:
        if tx.value(_DONE, counts | {"id": rebuild.id, "number": number}):
            projector_state.settle_rebuild(tx, projector)
