"""Runs on the connection that `projections migrate` hands it, or else on DATABASE_URL."""

from contextlib import nullcontext

import sqlalchemy as sa
from alembic import context

import tasks.bigquery.schema  # noqa: F401  It declares its tables on the same metadata.
from tasks import schema, tables
from tasks.database import Database
from tasks.migrations import connected
from tasks.registry import load_registry
from tasks.settings import Settings, load_settings

read_models = sa.MetaData()
for projector in load_registry(Settings.model_construct()).projectors.values():
    for table in projector.tables:
        tables.declare(table, read_models)


def is_ours(name, kind, parents):
    """The default schema may be shared with other services."""
    if kind == "schema":
        return name in (None, schema.SCHEMA)
    return kind != "table" or parents["schema_name"] == schema.SCHEMA or name in read_models.tables


handed = context.config.attributes.get("connection")
with nullcontext(handed) if handed else connected(Database(load_settings().database, 1, 60)) as connection:
    if not sa.inspect(connection).has_schema(schema.SCHEMA):
        connection.execute(sa.schema.CreateSchema(schema.SCHEMA))
    context.configure(
        connection=connection,
        target_metadata=[schema.metadata, read_models],
        version_table_schema=schema.SCHEMA,
        include_schemas=True,
        include_name=is_ours,
        compare_server_default=True,
    )
    context.run_migrations()
