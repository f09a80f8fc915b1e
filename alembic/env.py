"""Runs on the connection that `projections migrate` hands it, or else on DATABASE_URL."""

from contextlib import nullcontext

import sqlalchemy as sa
from alembic import context

import tasks.bigquery.schema  # These declare their tables on the same metadata.
import tasks.derived.schema
import tasks.inbox.schema
import tasks.journal.schema
import tasks.outbox.records
import tasks.reactions.schema  # noqa: F401
from tasks.db.database import Database
from tasks.db.schema import SCHEMA, metadata
from tasks.db.schema_changes import connected
from tasks.db.timing import DatabaseTiming
from workers.settings import load_settings

handed = context.config.attributes.get("connection")
own = None if handed else Database(load_settings().database, 1, 60, DatabaseTiming())
with connected(own) if own else nullcontext(handed) as connection:
    if not sa.inspect(connection).has_schema(SCHEMA):
        connection.execute(sa.schema.CreateSchema(SCHEMA))
    context.configure(
        connection=connection,
        target_metadata=metadata,
        version_table_schema=SCHEMA,
        include_schemas=True,
        include_name=lambda name, kind, parents: kind != "schema" or name == SCHEMA,
        compare_server_default=True,
    )
    if context.get_context().get_current_revision() is None:
        # Revision 0001 makes the learning tables, which may be unwanted or whose names may be taken. See 0003.
        connection.exec_driver_sql(f"SET LOCAL search_path = {SCHEMA}")
    context.run_migrations()
