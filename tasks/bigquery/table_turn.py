"""One table's turn in a flush: claim a batch, send it, and record the rows' outcomes and the table's backoff."""

import logging
from typing import TYPE_CHECKING

from models.errors import storable
from models.projection.exports import Export
from tasks.bigquery import claims
from tasks.bigquery.backoff import Pace
from tasks.bigquery.settings import settings_of
from tasks.db.database import Statements
from tasks.runtime.service import Service

if TYPE_CHECKING:
    from tasks.bigquery.sending import Sending

log = logging.getLogger(__name__)

BATCHES_A_CLAIM = 10
ROWS_A_CLAIM = 1000

_PACE = """
    SELECT trouble, failures, batch_limit, resized_at < now() - %s * interval '1 second'
    FROM projection_engine.bq_tables WHERE table_name = %s AND due_at <= now()
"""
# The table's backoff is extended by the probe's timeout, so that other workers send no probe meanwhile.
_WIN_PROBE = """
    UPDATE projection_engine.bq_tables SET due_at = now() + %s * interval '1 second'
    WHERE table_name = %s AND due_at <= now()
"""
_SET_PACE = """
    UPDATE projection_engine.bq_tables
    SET trouble = %(trouble)s, failures = %(failures)s, batch_limit = %(batch_limit)s,
        problem = CASE WHEN %(trouble)s IS NOT NULL THEN coalesce(%(problem)s, problem) END,
        due_at = now() + %(wait)s * interval '1 second', resized_at = now()
    WHERE table_name = %(table)s
"""
_SYNCED = "UPDATE projection_engine.bq_tables SET last_sync_at = now() WHERE table_name = %s"
_ERRED = "UPDATE projection_engine.bq_tables SET last_error = %s, last_error_at = now() WHERE table_name = %s"


def take_turn(service: Service, export: Export, claim: int) -> int | None:
    """Returns the number of rows inserted, or None if none was due."""
    database, settings, table = service.database, settings_of(service), export.source
    if not (due := database.row(_PACE, [settings.bq_sync_interval_seconds, table])):
        return None
    pace, may_grow = Pace(*due[:3]), due[3]
    if pace.trouble and not database.run(_WIN_PROBE, [settings.bq_sync_timeout_seconds, table]).rowcount:
        return None
    size = pace.batch_size(settings)
    limit = 1 if pace.trouble else size * max(1, min(BATCHES_A_CLAIM, ROWS_A_CLAIM // size))
    if not (rows := claims.take(service, table, claim, limit)):
        _set_pace(database, table, pace, pace.succeeded(settings, may_grow=may_grow))
        return None
    sending = _start(service, export)
    sending.send(rows, size, database.keep_alive)
    with database.transaction() as tx:
        completed = _settle(tx, claim, [row.id for row in rows], sending)
        if trouble := sending.trouble:
            after = pace.failed(trouble.kind, sending.trouble_rows, settings)
            _set_pace(tx, table, pace, after, after.wait(settings), storable(str(trouble)))
        else:
            _set_pace(tx, table, pace, pace.succeeded(settings, may_grow=may_grow) if sending.answered else pace)
    return completed


def _start(service: Service, export: Export) -> "Sending":
    """Google's libraries load here, once there is something to send."""
    from tasks.bigquery.client import BigQuery
    from tasks.bigquery.sending import Sending

    return Sending(BigQuery(settings_of(service)), export, service.timing.bigquery_turn)


def _settle(tx: Statements, claim: int, ids: list[int], sending: "Sending") -> int:
    table = sending.export.source
    completed = claims.complete(tx, claim, sending.completed)
    claims.give_back(tx, claim, sending.invalid, invalid=True)
    claims.give_back(tx, claim, sending.unlucky, use_retry=True)
    claims.give_back(tx, claim, dict.fromkeys(set(ids).difference(sending.completed, sending.invalid, sending.unlucky)))
    if completed:
        tx.run(_SYNCED, [table])
    if error := sending.trouble or next(iter(sending.invalid.values()), None):
        note_error(tx, table, str(error), str(sending.trouble or "a row is invalid"))
    return completed


def _set_pace(tx: Statements, table: str, old: Pace, new: Pace, wait: float = 0, problem: str | None = None) -> None:
    if old.trouble or new != old:
        tx.run(_SET_PACE, vars(new) | {"table": table, "wait": wait, "problem": problem})


def note_error(tx: Statements, table: str, error: str, logged: str) -> None:
    """`logged` must not quote a row, because no erasure reaches a log."""
    log.warning("BigQuery sync of %s: %r; see `projections bq status`", table, logged[:1000])
    tx.run(_ERRED, [storable(error[:1000]), table])
