"""The work of a rebuild. Its chunks wait in a table, so it goes on after any crash, on whichever workers there are."""

from collections.abc import Collection
from dataclasses import dataclass
from time import monotonic

from models.projector import Projector
from tasks import arrays, chunks, entries, parking, rebuilds, refold, registration
from tasks.database import Transaction
from tasks.errors import Problem
from tasks.names import key_of_user
from tasks.parking import Failure
from tasks.service import Service
from tasks.watch import Watch, idle_limit
from tasks.work import rebuild_chunks

MAX_BATCH_SIZE = 1_000_000
MAX_PARALLELISM = 256
_SLICE_SECONDS = 0.03  # Short, because new events wait for the same workers.

_RUNNING = """
    SELECT id, ordering_key, from_position, batch_size, chunks FROM projection_engine.rebuilds
    WHERE id = %s AND projector = %s AND state = 'running'
"""
_PLAN = """
    INSERT INTO projection_engine.rebuild_chunks (rebuild_id, first_key, end_key, number)
    SELECT %(id)s, * FROM unnest(%(firsts)s::text[], %(ends)s::text[]) WITH ORDINALITY;
    UPDATE projection_engine.rebuilds SET chunks = cardinality(%(firsts)s::text[]) WHERE id = %(id)s
"""
_TAKE = """
    SELECT number, first_key, end_key FROM projection_engine.rebuild_chunks WHERE rebuild_id = %s
    ORDER BY number LIMIT 1 FOR UPDATE SKIP LOCKED
"""
# It fails at the cap on parked keys, since it would only go on to park everyone.
_DONE = """
    DELETE FROM projection_engine.rebuild_chunks WHERE rebuild_id = %(id)s AND number = %(number)s;
    UPDATE projection_engine.rebuilds
    SET chunks_done = chunks_done + 1, keys = keys + %(keys)s, keys_failed = keys_failed + %(failed)s,
        rows_changed = rows_changed + %(changed)s
    WHERE id = %(id)s;
    UPDATE projection_engine.rebuilds
    SET state = CASE WHEN chunks_done = chunks THEN 'done' ELSE 'failed' END, finished_at = clock_timestamp()
    WHERE id = %(id)s AND state = 'running' AND (chunks_done = chunks OR %(newly_failed)s AND keys_failed >= %(cap)s)
    RETURNING state = 'done' AND ordering_key IS NULL AND from_position = 0
"""
_NO_DRIFT = "UPDATE projection_engine.projectors SET drift = 0 WHERE name = %s"


@dataclass(frozen=True)
class _Rebuild:
    id: int
    ordering_key: str | None
    from_position: int
    batch_size: int
    chunks: int | None


def request(
    service: Service,
    projectors: Collection[str] = (),
    user_id: str | None = None,
    from_position: int = 0,
    batch_size: int | None = None,
    parallelism: int | None = None,
    adopt: bool = False,
) -> list[int]:
    """Start a rebuild of each projector, and return their ids. `adopt` first accepts this process's version."""
    if adopt and (not projectors or user_id is not None or from_position):
        raise Problem("--adopt rebuilds whole projectors: name them, and give no --user or --from-position")
    for name, value, most in (
        ("batch size", batch_size, MAX_BATCH_SIZE),
        ("parallelism", parallelism, MAX_PARALLELISM),
    ):
        if value is not None and not 1 <= value <= most:
            raise Problem(f"the {name} must be from 1 to {most:,}")
    if not 0 <= from_position <= (head := entries.head(service.database)):
        raise Problem(f"there is no position {from_position}; the journal's head is at {head}")
    key, ids = None if user_id is None else key_of_user(user_id), []
    for projector in service.registry.with_rows(projectors):
        with service.database.transaction() as tx:
            if adopt:
                registration.adopt_version(service, tx, projector)
            ids.append(rebuilds.start(service, tx, projector, key, from_position, batch_size, parallelism))
    return ids


def run(service: Service, projector: Projector, rebuild_id: int, runner: int) -> None:
    """A runner is a chain of tasks. Two with one number soon meet at its claim, and one of them ends there."""
    slice_ends = monotonic() + _SLICE_SECONDS
    while monotonic() < slice_ends:
        with service.database.transaction(idle=idle_limit(projector)) as tx:
            if not tx.claim(f"rebuild {rebuild_id} {runner}") or not _step(service, tx, projector, rebuild_id, runner):
                return
    service.wake([rebuild_chunks(projector.name, rebuild_id, runner)])


def _step(service: Service, tx: Transaction, projector: Projector, rebuild_id: int, runner: int) -> bool:
    if (found := tx.row(_RUNNING, [rebuild_id, projector.name])) is None:
        return False
    rebuild = _Rebuild(*found)
    if rebuild.chunks is None:
        if runner == 0:
            _plan(service, tx, projector, rebuild)
        return runner == 0
    if (taken := tx.row(_TAKE, [rebuild.id])) is None:
        return False
    _refold_chunk(service, tx, projector, rebuild, taken[0], taken[1:])
    return True


def _plan(service: Service, tx: Transaction, projector: Projector, rebuild: _Rebuild) -> None:
    key = rebuild.ordering_key
    planned = [chunks.of_key(key)] if key else chunks.plan(tx, projector, rebuild.batch_size)
    firsts, ends = map(arrays.array, zip(*planned, strict=True))
    tx.run(_PLAN, {"id": rebuild.id, "firsts": firsts, "ends": ends})
    service.wake_after(tx, *rebuilds.runners(rebuilds.progress(tx, [rebuild.id])[0])[1:])


def _refold_chunk(
    service: Service, tx: Transaction, projector: Projector, rebuild: _Rebuild, number: int, chunk: chunks.Chunk
) -> None:
    watch = Watch(service, projector, tx, f"rebuild {rebuild.id} chunk {number}")
    if watch.death and watch.death.position:
        _blame(service, tx, projector, watch, watch.death.position)
    done = {"id": rebuild.id, "number": number, "keys": 0, "failed": 0, "changed": 0, "newly_failed": False}
    with watch.running(rebuild.batch_size):
        for keys in chunks.keys_in(tx, projector, chunk, rebuild.from_position):
            outcome = refold.refold(service, tx, projector, keys, watch, mend=True)
            done["keys"] += len(keys)
            done["failed"] += len(outcome.failures) + len(outcome.skipped)
            done["changed"] += len(outcome.changes)
            done["newly_failed"] |= bool(outcome.failures)
    if tx.value(_DONE, done | {"cap": service.settings.max_parked_keys}):
        tx.run(_NO_DRIFT, [projector.name])


def _blame(service: Service, claim: Transaction, projector: Projector, watch: Watch, position: int) -> None:
    """Park the key that was being folded when the last runner died. Its retries show if it was to blame."""
    if key := entries.key_at(claim, position):
        with refold.locked(service, projector, key, watch) as (tx, lane):
            for stands_at in refold.positions(tx, projector, [key]).values():
                parking.park(service, tx, lane, [(Failure.death(key, position, alone=False), stands_at)])
                lane.move(tx, lane.position)
