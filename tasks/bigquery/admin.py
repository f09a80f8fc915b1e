"""Comparing BigQuery's dataset, tables and views with the declared exports, and creating what is missing."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from google.cloud import bigquery

from models.projection.exports import Export
from tasks.bigquery import switch
from tasks.bigquery.client import BigQuery, explained
from tasks.bigquery.journal_export import EVENTS, earlier_views
from tasks.bigquery.settings import settings_of
from tasks.runtime.service import Service

_LEGACY_TYPES = {"INTEGER": "INT64", "FLOAT": "FLOAT64", "BOOLEAN": "BOOL"}
_MISSING = "is missing; run `projections bq setup`"


class Finding(NamedTuple):
    name: str
    words: str
    fine: bool = False


def check(service: Service) -> Iterator[Finding]:
    switch.require_settings(service)
    return _compare(service, create=False)


def set_up(service: Service) -> Iterator[Finding]:
    """Creates what is missing, including new columns of change logs, and updates old views. It drops nothing."""
    switch.require_settings(service)
    switch.switch_on(service)
    return _compare(service, create=True)


def _compare(service: Service, *, create: bool) -> Iterator[Finding]:
    connection = BigQuery(settings_of(service))
    dataset = bigquery.Dataset(connection.dataset)
    if location := settings_of(service).bq_sync_location:
        dataset.location = location
    with explained(connection.dataset):
        found = connection.find(connection.client.get_dataset, connection.dataset)
        if not found and create:
            connection.client.create_dataset(dataset, exists_ok=True, **connection.call_options)
    yield _presence(connection.dataset, found, create)
    for export in service.registry.exports.values() if found or create else ():
        with explained(f"{connection.dataset}.{export.table}"):
            yield from _table(connection, export, create)
            yield from _view(connection, export, create) if export.view else ()


def _presence(name: str, found: Any, create: bool) -> Finding:
    return Finding(name, "exists" if found else "created" if create else _MISSING, fine=bool(found or create))


def _table(connection: BigQuery, export: Export, create: bool) -> list[Finding]:
    path = f"{connection.dataset}.{export.table}"
    if not (found := connection.find(connection.client.get_table, path)):
        if create:
            connection.client.create_table(_declared(path, export), exists_ok=True, **connection.call_options)
        return [_presence(export.table, found, create)]
    findings, present = [], {column.name.lower() for column in found.schema}
    added = [field for field in export.schema if field.name.lower() not in present and field.mode != "REQUIRED"]
    if create and export.key and added:
        found.schema = [*found.schema, *(bigquery.SchemaField(field.name, field.type, field.mode) for field in added)]
        found = connection.client.update_table(found, ["schema"], **connection.call_options)
        findings = [Finding(export.table, f"added the column {field.name}", fine=True) for field in added]
    findings += [Finding(export.table, words) for words in _differences(found, export)]
    return findings or [_presence(export.table, found, create)]


def _declared(path: str, export: Export) -> Any:
    columns = [bigquery.SchemaField(one.name, one.type, one.mode, one.default) for one in export.schema]
    table = bigquery.Table(path, columns)
    if export.partition:
        table.time_partitioning = bigquery.TimePartitioning("DAY", export.partition)
    if export.cluster_by:
        table.clustering_fields = list(export.cluster_by)
    return table


def _differences(found: Any, export: Export) -> Iterator[str]:
    columns = {column.name.lower(): column for column in found.schema}
    for field in export.schema:
        if (column := columns.pop(field.name.lower(), None)) is None:
            yield f"has no column {field.name}"
            continue
        kind = _LEGACY_TYPES.get(column.field_type, column.field_type)
        if (kind, column.mode) != (field.type, field.mode):
            yield f"has {field.name} as {column.mode} {kind}, and the export as {field.mode} {field.type}"
    for column in columns.values():
        if column.mode == "REQUIRED" and not column.default_value_expression:
            yield f"requires {column.name}, which the export does not send"
    if (partition := found.time_partitioning and found.time_partitioning.field) != export.partition:
        yield f"is partitioned by {partition or 'no column'}, and the export by {export.partition or 'none'}"
    if (clusters := found.clustering_fields or []) != list(export.cluster_by):
        yield f"is clustered by ({', '.join(clusters)}), and the export by ({', '.join(export.cluster_by)})"


def _view(connection: BigQuery, export: Export, create: bool) -> list[Finding]:
    view = bigquery.Table(path := f"{connection.dataset}.{export.view}")
    view.view_query = export.view_query(connection.dataset)
    found = connection.find(connection.client.get_table, path)
    if not found and create:
        connection.client.create_table(view, exists_ok=True, **connection.call_options)
    # bqemulator does not return a view's query.
    is_hidden = found and found.table_type == "VIEW" and not found.view_query
    if not found or is_hidden or (words := (found.view_query or "").split()) == view.view_query.split():
        return [_presence(view.table_id, found, create)]
    if export is not EVENTS or words not in map(str.split, earlier_views(connection.dataset)):
        return [Finding(view.table_id, "is not the export's view; delete it and run `projections bq setup`")]
    if create:
        connection.client.update_table(view, ["view_query"], **connection.call_options)
    return [Finding(view.table_id, "updated" if create else "is out of date; run `projections bq setup`", create)]
