"""The sync's status. It reads the counts and one row per table, so a long queue does not slow it."""

from collections import Counter, defaultdict
from datetime import datetime, timedelta
from typing import Any

from tasks.bigquery import redactions
from tasks.bigquery.sending import sink_name
from tasks.bigquery.settings import settings_of
from tasks.db.database import Statements
from tasks.outbox import records
from tasks.outbox.policy import Pace
from tasks.runtime.service import Service

STATUSES = ("pending", "syncing", "completed", "failed")
_UNDECLARED = "no export is declared for it; name the module that has one in the workers' PROJECTOR_MODULES"

_COUNTS = """
    SELECT table_name, sync_status, sum(rows)::bigint,
           coalesce(sum(rows) FILTER (WHERE created_at < now() - (%s + 1) * interval '1 second'), 0)::bigint
    FROM projection_engine.bq_counts GROUP BY 1, 2
"""
_TABLES = "SELECT *, now() FROM projection_engine.bq_tables"
_OLDEST = """
    SELECT greatest(0, extract(epoch FROM now() - created_at))::float FROM projection_engine.bq_sync_queue
    WHERE table_name = %(table)s AND sync_status BETWEEN %(state)s AND %(state)s ORDER BY sync_status, id LIMIT 1
"""
_ERASURES = "SELECT count(*), max(problem) FROM projection_engine.bq_erasures"


def status(service: Service) -> dict[str, Any]:
    settings = settings_of(service)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    with service.database.transaction(snapshot=True) as tx:
        for name, state, rows, overdue in tx.rows(_COUNTS, [2 * settings.bq_sync_interval_seconds]):
            counts[name].update({state: rows, "overdue": overdue if state == "pending" else 0})
        tables: dict[str, dict[str, Any]] = {table["table_name"]: table for table in tx.records(_TABLES)}
        paces = {name: records.read(tx, sink_name(name)) for name in tables}
        ages = [_age(tx, name, "pending") for name, count in counts.items() if count["pending"]]
        erasures, erasure_problem = tx.row(_ERASURES)
    total = sum(counts.values(), Counter[str]())
    declared = {*tables, *(service.registry.exports if settings.bq_sync_enabled else ())}
    erred = [table for table in tables.values() if table["last_error_at"]]
    last_erred = max(erred, key=lambda table: table["last_error_at"], default={})
    return {
        "enabled": bool(settings.bq_sync_enabled) or any(table["enabled"] for table in tables.values()),
        "queueStats": {state: total[state] for state in STATUSES},
        "lastSyncAt": _text(max(filter(None, (table["last_sync_at"] for table in tables.values())), default=None)),
        "lastErrorAt": _text(last_erred.get("last_error_at")),
        "lastError": last_erred.get("last_error"),
        "tableStats": {
            name: _table(counts[name], tables.get(name, {}), paces.get(name, Pace()), declared=name in declared)
            for name in sorted(declared.union(name for name, count in counts.items() if count.total()))
        },
        "overdueCount": total["overdue"],
        "oldestPendingSeconds": max((age for age in ages if age is not None), default=None),
        "erasures": {"pending": erasures, "problem": erasure_problem},
        "redactions": [one.text for one in redactions.pending(service)],
    }


def oldest_unsent_seconds(service: Service) -> float | None:
    """The age of the oldest row that is pending or in flight."""
    with service.database.transaction(snapshot=True) as tx:
        ages = [_age(tx, table["table_name"], state) for table in tx.records(_TABLES) for state in STATUSES[:2]]
    return max((age for age in ages if age is not None), default=None)


def _age(tx: Statements, table: str, state: str) -> float | None:
    seconds: float | None = tx.value(_OLDEST, {"table": table, "state": state})
    return seconds


def _table(count: Counter[str], table: dict[str, Any], pace: Pace, *, declared: bool) -> dict[str, Any]:
    return {
        "pending": count["pending"],
        "synced": count["completed"],
        "failed": count["failed"],
        "problem": pace.problem if declared else _UNDECLARED,
        "retryAt": _text(table["now"] + timedelta(seconds=pace.wait)) if pace.failures else None,
        "needsBackfill": table.get("needs_backfill", False),
    }


def _text(instant: datetime | None) -> str | None:
    return instant.isoformat().replace("+00:00", "Z") if instant else None
