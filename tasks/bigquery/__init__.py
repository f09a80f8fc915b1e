"""BigQuery sync: an outbox in PostgreSQL, and the flush that empties it. `enqueue` is the API for applications."""

from typing import Any

__all__ = ["enqueue"]

_ENQUEUE = "SELECT projection_engine.enqueue(%s::text, %s::text, %s::text)"


def enqueue(connection: Any, table_name: str, record_id: object, operation: str = "INSERT") -> int | None:
    """Queue a row for BigQuery in the caller's transaction. Return its id in the queue, or None if sync is off.

    Args:
        connection: A SQLAlchemy session or connection, or a psycopg connection or cursor.
        table_name: The source table of an `Export`.
        record_id: The row's primary key.
        operation: `INSERT`, `UPDATE` or `DELETE`.
    """
    if hasattr(connection, "flush"):
        connection.flush()  # The row is read from the database, so a session's pending changes must be there.
        connection = connection.connection()
    parameters = (table_name, None if record_id is None else str(record_id), operation)
    if hasattr(connection, "exec_driver_sql"):
        result = connection.exec_driver_sql(_ENQUEUE, parameters)
    else:
        result = getattr(connection, "connection", connection).cursor()
        result.execute(_ENQUEUE, parameters)
    row = result.fetchone()
    queued = row["enqueue"] if isinstance(row, dict) else row[0]
    return None if queued is None else int(queued)
