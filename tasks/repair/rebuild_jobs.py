"""Starting, following and cancelling rebuilds. `tasks.rebuild_runs` does their work."""

from collections.abc import Collection
from typing import Any

from models.projector import Projector
from tasks.database import Statements, Transaction
from tasks.service import Service
from tasks.work import Work, rebuild_chunks

CHUNK_EVENTS = 2000  # Few, because new events wait for the same workers.

# A rebuild of everything makes those that are running needless.
_START = """
    UPDATE projection_engine.rebuilds SET state = 'cancelled', finished_at = now()
    WHERE projector = %(projector)s AND state = 'running' AND %(key)s IS NULL AND %(from_position)s = 0;
    INSERT INTO projection_engine.rebuilds (projector, ordering_key, from_position, batch_size, parallelism, state)
    VALUES (%(projector)s, %(key)s, %(from_position)s, %(batch_size)s, %(parallelism)s, 'running') RETURNING id
"""
_PROGRESS = """
    SELECT id, projector, state, chunks, chunks_done, keys, keys_failed, rows_changed, parallelism, started_at,
           extract(epoch FROM coalesce(finished_at, now()) - started_at)::float AS seconds,
           CASE WHEN state = 'running' AND chunks_done > 0
                THEN extract(epoch FROM now() - started_at)::float * (chunks - chunks_done) / chunks_done
           END AS seconds_left
    FROM projection_engine.rebuilds
    WHERE CASE WHEN %(ids)s IS NULL THEN state = 'running' ELSE id = ANY(%(ids)s::bigint[]) END ORDER BY id
"""
_CANCEL = """
    UPDATE projection_engine.rebuilds SET state = 'cancelled', finished_at = now()
    WHERE state = 'running' AND projector = ANY(%s) RETURNING id
"""


def start(
    service: Service,
    tx: Transaction,
    projector: Projector,
    ordering_key: str | None = None,
    from_position: int = 0,
    batch_size: int | None = None,
    parallelism: int | None = None,
) -> int:
    runners = 1 if ordering_key else parallelism or projector.lanes
    asked = {"projector": projector.name, "key": ordering_key, "from_position": from_position, "parallelism": runners}
    size = batch_size or min(CHUNK_EVENTS, service.batch_size(projector))
    rebuild_id: int = tx.value(_START, asked | {"batch_size": size})
    service.wake_after(tx, rebuild_chunks(projector.name, rebuild_id, 0))
    return rebuild_id


def progress(tx: Statements, ids: Collection[int] | None = None) -> list[dict[str, Any]]:
    """Of these rebuilds, or of all that are running."""
    return tx.records(_PROGRESS, {"ids": None if ids is None else list(ids)})


def runners(rebuild: dict[str, Any]) -> list[Work]:
    return [rebuild_chunks(rebuild["projector"], rebuild["id"], runner) for runner in range(rebuild["parallelism"])]


def cancel(service: Service, names: Collection[str] = ()) -> list[dict[str, Any]]:
    """The keys that were mended stay mended."""
    cancelled = service.database.values(_CANCEL, [[projector.name for projector in service.registry.with_rows(names)]])
    return progress(service.database, cancelled)
