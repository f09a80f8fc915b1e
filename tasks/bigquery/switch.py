"""Whether changes are queued. The database records it, because processes can disagree and SQL reads no settings.

A process that was not told about the sync therefore queues its changes too. Only an explicit `false` switches it off.
"""

import logging
from collections.abc import Collection

from models.projection.exports import Export
from tasks.bigquery import source_tables, withholding
from tasks.bigquery.journal_export import EVENTS
from tasks.bigquery.settings import BIGQUERY_QUEUE, settings_of
from tasks.db.database import Transaction
from tasks.db.errors import Problem
from tasks.derived import records as derived
from tasks.projection import checkpoints
from tasks.runtime.service import Service

log = logging.getLogger(__name__)

_KNOWN = "SELECT table_name FROM projection_engine.bq_tables WHERE enabled OR %s"
_ON = """
    INSERT INTO projection_engine.bq_tables AS known (table_name, needs_backfill) VALUES (%s, %s)
    ON CONFLICT (table_name) DO UPDATE SET enabled = true, needs_backfill = excluded.needs_backfill
    WHERE NOT known.enabled
"""
_OFF = "UPDATE projection_engine.bq_tables SET enabled = false WHERE enabled"
_MAY_READ = "SELECT has_table_privilege(%s, 'SELECT')"
_HAS_ROWS = "SELECT EXISTS (SELECT FROM {})"


def require_settings(service: Service) -> None:
    if not settings_of(service).bq_sync_enabled:
        raise Problem("BigQuery sync is not enabled here; set BQ_SYNC_ENABLED=true and BQ_SYNC_PROJECT_ID")


def worker_starts(service: Service, queues: Collection[str]) -> None:
    enabled = settings_of(service).bq_sync_enabled
    if enabled:
        switch_on(service)
    elif enabled is False and BIGQUERY_QUEUE in queues and service.database.run(_OFF).rowcount:
        log.warning("BigQuery sync is now off: changes are no longer queued, and will need `projections bq backfill`")
    for export in () if enabled else service.registry.exports.values():  # The process that sends may lack our classes.
        withholding.record(service, export)


def switch_on(service: Service, *, only_new: bool = False) -> None:
    known = service.database.values(_KNOWN, [only_new])
    for name, export in service.registry.exports.items():
        if name not in known:
            _switch_on(service, export)
        withholding.record(service, export)


def _switch_on(service: Service, export: Export) -> None:
    """Locks the table's writers, so that each of their batches is either visible here or queued."""
    with service.database.transaction() as tx:
        lock_writer(service, tx, export)
        tx.run(_ON, [export.source, _has_unqueued_rows(tx, export)])


def lock_writer(service: Service, tx: Transaction, export: Export) -> None:
    """Wait for the batches that are writing the source table, if the service writes it."""
    for writer in (service.registry.writer(one) for one in service.registry.tables if one.name == export.source):
        if writer.name in service.registry.derived:
            derived.of(tx, writer.name, lock=True)
        else:
            checkpoints.lock_all(service, tx, writer.name)


def _has_unqueued_rows(tx: Transaction, export: Export) -> bool:
    """Never true for events, because their projector resumes from its checkpoint."""
    if export is EVENTS or not (source := source_tables.describe(tx, export)):
        return False
    # Sending needs no SELECT grant on an application's table, so a missing grant must not stop it.
    if not tx.value(_MAY_READ, [source.relation]):
        return True
    return bool(source_tables.open_transactions(tx, source) or tx.value(_HAS_ROWS.format(source.relation)))
