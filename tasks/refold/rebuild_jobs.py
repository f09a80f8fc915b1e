"""Starting, following and cancelling rebuilds. `tasks.refold.rebuild_worker` does their work."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Literal, cast

from typing_extensions import TypedDict

from models.projection.derived import Derived
from models.projection.projector import Projector
from tasks.audit import actions
from tasks.db import arrays
from tasks.db.arguments import key_of_user
from tasks.db.database import Statements, Transaction
from tasks.db.errors import Problem
from tasks.journal import aliases, entries, tombstones
from tasks.projection import checkpoints, columns, projector_state
from tasks.runtime.extension import extension_running
from tasks.runtime.service import Service
from tasks.runtime.wakeups import Work, rebuild_chunks

CHUNK_EVENTS = 2000  # Chunks are small, because new events wait for the same workers.
MAX_BATCH_SIZE = 1_000_000
MAX_PARALLELISM = 256

_START = """
    INSERT INTO projection_engine.rebuilds (projector, ordering_key, from_position, batch_size, parallelism, state)
    VALUES (%(projector)s, %(key)s, %(from_position)s, %(batch_size)s, %(parallelism)s, 'running') RETURNING id
"""
_PROGRESS = """
    SELECT id, projector, state, chunks, chunks_done, keys, keys_failed, rows_changed, parallelism, started_at,
           ordering_key IS NULL AND from_position = 0 AS whole,
           extract(epoch FROM coalesce(finished_at, now()) - started_at)::float AS seconds,
           CASE WHEN state = 'running' AND chunks_done > 0
                THEN extract(epoch FROM now() - started_at)::float * (chunks - chunks_done) / chunks_done
           END AS seconds_left
    FROM projection_engine.rebuilds
    WHERE CASE WHEN %(ids)s IS NULL THEN state = 'running' ELSE id = ANY(%(ids)s::bigint[]) END ORDER BY id
"""
_CANCEL = """
    UPDATE projection_engine.rebuilds SET state = 'cancelled', finished_at = now()
    WHERE state = 'running' AND projector = ANY(%s) AND id = coalesce(%s, id) RETURNING id
"""
_ADVANCE = """
    UPDATE projection_engine.rebuilds
    SET chunks_done = chunks_done + 1, chunks = CASE WHEN %(ended)s THEN chunks_done + 1 END, keys = keys + %(keys)s,
        keys_failed = keys_failed + %(failed)s, rows_changed = rows_changed + %(changed)s,
        state = CASE WHEN %(ended)s THEN 'done' ELSE state END,
        finished_at = CASE WHEN %(ended)s THEN clock_timestamp() END
    WHERE id = %(id)s AND state = 'running'
"""
_AT_EDGES = """
    SELECT projector, array_agg(DISTINCT key) FROM projection_engine.rebuilds
    JOIN projection_engine.rebuild_chunks ON rebuild_id = id, unnest(ARRAY[first_key, end_key]) key
    WHERE key = ANY(%s::text[]) AND state = 'running' GROUP BY 1
"""
_DROP_CHUNKS = """
    DELETE FROM projection_engine.rebuild_chunks
    WHERE rebuild_id IN (SELECT id FROM projection_engine.rebuilds WHERE state <> 'running')
"""


class Rebuild(TypedDict):
    id: int
    projector: str
    state: Literal["running", "done", "cancelled", "failed"]
    chunks: int | None
    chunks_done: int
    keys: int
    keys_failed: int
    rows_changed: int
    parallelism: int
    started_at: datetime
    whole: bool
    seconds: float
    seconds_left: float | None


@actions.recorded("rebuild", listing="rebuilds")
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
    key, ids = None if user_id is None else aliases.resolved(service.database, key_of_user(user_id)), []
    chosen = service.registry.writers(projectors)
    if (adopt or from_position) and (named := [one.name for one in chosen if projectors and isinstance(one, Derived)]):
        raise Problem(
            f"{named[0]} is a derived table: it has no positions, and `projections migrate` adopts its version"
        )
    if key is not None and tombstones.erased(service.database, [key]):
        return []  # There is nothing to rebuild, and the rebuild's record would keep the erased id.
    for one in chosen:
        with service.database.transaction() as tx:
            if isinstance(one, Projector):
                if adopt:
                    adopt_version(service, tx, one)
                ids.append(start(service, tx, one, key, from_position, batch_size, parallelism))
            elif not from_position and (key is None or one.table.owners_in([key])):
                ids.append(_start_derived(service, tx, one.name, key))
    return ids


def _start_derived(service: Service, tx: Transaction, name: str, key: str | None) -> int:
    """Start a derived table's rebuild. It needs no rebuild tasks, since the table's own sink does the work."""
    rebuild_id = _record(tx, name, key, 0, CHUNK_EVENTS, 0)
    if extension := extension_running(service, name):
        extension.rebuild(service, tx, name, rebuild_id, key)
    return rebuild_id


def advance(tx: Statements, rebuild_id: int, counts: Mapping[str, int], *, ended: bool) -> bool:
    """Record one finished chunk of a derived table's rebuild. Returns False if the rebuild was cancelled."""
    return bool(tx.run(_ADVANCE, {**counts, "id": rebuild_id, "ended": ended}).rowcount)


def adopt_version(service: Service, tx: Transaction, projector: Projector) -> None:
    """Record this process's version. All lanes are locked, so the old version cannot write behind the rebuild."""
    checkpoints.lock_all(service, tx, projector.name)
    projector_state.adopt(tx, projector)
    if projector.tables:
        projector_state.owe_rebuild(tx, projector, f"its version changed to {projector.version}")


def adopt_columns(service: Service, tx: Transaction, projector: Projector) -> None:
    """Adopt the projector's columns if `migrate` has just deployed them. A new column starts a rebuild."""
    if projector_state.of(tx, projector.name).columns_are_due(projector):
        checkpoints.lock_all(service, tx, projector.name)
        still_due = projector_state.lock(tx, projector.name).columns_are_due(projector)
        if still_due and (new := projector_state.adopt(tx, projector)):
            owe(service, tx, projector, f"it got {columns.listed(new)}")


def owe(service: Service, tx: Transaction, projector: Projector, reason: str) -> None:
    """Record that a whole rebuild is owed, and start it."""
    projector_state.owe_rebuild(tx, projector, reason)
    start(service, tx, projector)


def start(
    service: Service,
    tx: Transaction,
    projector: Projector,
    ordering_key: str | None = None,
    from_position: int = 0,
    batch_size: int | None = None,
    parallelism: int | None = None,
) -> int:
    chains = 1 if ordering_key else parallelism or projector.lanes
    size = batch_size or min(CHUNK_EVENTS, service.batch_size(projector))
    rebuild_id = _record(tx, projector.name, ordering_key, from_position, size, chains)
    service.wake_after(tx, rebuild_chunks(projector.name, rebuild_id, 0))
    return rebuild_id


def _record(tx: Statements, name: str, key: str | None, from_position: int, batch_size: int, chains: int) -> int:
    if key is None and not from_position:  # A whole rebuild makes the running ones needless.
        cancel_all(tx, name)
    asked = {"projector": name, "key": key, "from_position": from_position, "parallelism": chains}
    return int(tx.value(_START, asked | {"batch_size": batch_size}))


def progress(tx: Statements, ids: Collection[int] | None = None) -> list[Rebuild]:
    """The progress of the rebuilds with these ids, or of all that are running."""
    return cast(list[Rebuild], tx.records(_PROGRESS, {"ids": None if ids is None else list(ids)}))


def latest_ids(tx: Statements) -> list[int]:
    return tx.values("SELECT max(id) FROM projection_engine.rebuilds GROUP BY projector")


def first_tasks(rebuild: Rebuild) -> list[Work]:
    return [rebuild_chunks(rebuild["projector"], rebuild["id"], chain) for chain in range(rebuild["parallelism"])]


@actions.recorded("cancel rebuild", listing="rebuilds")
def cancel(service: Service, names: Collection[str] = (), only: int | None = None) -> list[Rebuild]:
    """Cancel running rebuilds. The keys that were already rebuilt keep their new rows."""
    chosen = [projector.name for projector in service.registry.writers(names)]
    return progress(service.database, service.database.values(_CANCEL, [chosen, only]))


def cancel_all(tx: Statements, name: str) -> None:
    tx.run(_CANCEL, [[name], None])


def at_edges(tx: Statements, keys: Collection[str]) -> dict[str, list[str]]:
    """By projector, the given keys at which a chunk of a running rebuild starts or ends."""
    return dict(tx.rows(_AT_EDGES, [arrays.array(keys)]))


def erase(tx: Statements, keys: Collection[str]) -> None:
    of_keys = "DELETE FROM projection_engine.rebuilds WHERE ordering_key = ANY(%s::text[])"
    tx.run(f"{of_keys}; {_DROP_CHUNKS}", [arrays.array(keys)])


def prune(tx: Statements, days: float) -> None:
    tx.run("DELETE FROM projection_engine.rebuilds WHERE finished_at < now() - %s * interval '1 day'", [days])
    tx.run(_DROP_CHUNKS)
