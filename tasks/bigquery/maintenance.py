"""The queue's upkeep after each flush: pruning completed rows, and totalling the counts."""

from tasks.bigquery.settings import settings_of
from tasks.runtime.service import Service

PRUNED_AT_ONCE = 10_000

# Looks only at the oldest rows, so that it costs little however many are kept. Rows of a user who is being erased stay,
# to tell the erasure that it must delete from their table again.
_PRUNE = """
    DELETE FROM projection_engine.bq_sync_queue WHERE id = ANY(ARRAY(
        SELECT id FROM (
            SELECT id, synced_at, flag_in, user_id FROM projection_engine.bq_sync_queue
            WHERE table_name = %(table)s AND sync_status BETWEEN 'completed' AND 'completed'
            ORDER BY sync_status, id LIMIT %(limit)s
        ) oldest WHERE flag_in IS NULL AND synced_at <= now() - %(hours)s * interval '1 hour'
          AND NOT EXISTS (SELECT FROM projection_engine.bq_erasures WHERE user_id = oldest.user_id)
    ))
"""
_TABLES = "SELECT table_name FROM projection_engine.bq_tables"
# The timestamp is kept only as long as it is needed to tell whether a pending row is overdue.
_SUM_UP = """
    WITH counted AS (DELETE FROM projection_engine.bq_counts RETURNING *)
    INSERT INTO projection_engine.bq_counts (table_name, sync_status, created_at, rows)
    SELECT table_name, sync_status, CASE
               WHEN sync_status = 'pending' AND created_at > now() - %s * interval '1 second' THEN created_at
               ELSE '-infinity'
           END, sum(rows)
    FROM counted GROUP BY 1, 2, 3 HAVING sum(rows) <> 0
"""


def tidy(service: Service) -> bool:
    """Returns whether more is left to prune."""
    settings = settings_of(service)
    with service.database.transaction() as tx:
        asked = {"limit": PRUNED_AT_ONCE, "hours": settings.bq_sync_retention_hours}
        pruned = [tx.run(_PRUNE, asked | {"table": table}).rowcount for table in tx.values(_TABLES)]
        tx.run(_SUM_UP, [max(600, 2 * settings.bq_sync_interval_seconds)])
    return any(count > PRUNED_AT_ONCE / 2 for count in pruned)
