"""Storing changed rows together with the record of what must follow from them."""

from collections.abc import Collection, Sequence

from models.folding import Change
from tasks import arrays, rows
from tasks.bigquery.changes import queue_rows
from tasks.database import Transaction
from tasks.service import Service
from tasks.work import INVALIDATE

_MARK_STALE = "INSERT INTO projection_engine.stale_users (user_ids) VALUES (%s::text[])"


def store(service: Service, tx: Transaction, changes: Sequence[Change]) -> None:
    rows.write(tx, changes)
    queue_rows(tx, changes, service.registry.exports if service.settings.bq_sync_enabled else ())
    mark_stale(service, tx, {change.key[0] for change in changes if change.table.key[0] == "user_id"})


def mark_stale(service: Service, tx: Transaction, user_ids: Collection[str]) -> None:
    if user_ids and service.settings.cache_invalidation:
        tx.run(_MARK_STALE, [arrays.array(user_ids)])
        service.wake_after(tx, INVALIDATE)
