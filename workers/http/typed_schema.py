"""The OpenAPI document with an application's own tables and event types, as far as a token may use them.

This adds no routes. A table's path is that of the generic route, with the table's name filled in. The struct `Line` is
named `Line` in an event and `StoredLine` in a row. A name that is taken gets a number, as in `Receipt2`.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, get_type_hints
from urllib.parse import quote

from msgspec import inspect
from msgspec.structs import replace

from models.events.corrections import Amended, Voided
from models.events.envelope import Event, type_name
from models.projection.columns import PYTHON_TYPES, Column
from models.projection.row import Table
from tasks.queries.relations import Relation
from tasks.runtime.service import Service
from workers.http.access import sights_of
from workers.http.json_schemas import (
    NULL,
    Components,
    Names,
    Schema,
    any_of,
    described,
    list_of,
    object_of,
    reference,
)
from workers.http.tokens import Access

_GENERIC_PATH = "/api/tables/{name}"
_RANGES = ("gt", "gte", "lt", "lte")
# The Python type with the same JSON form as each SQL type, including types that only views can have.
_OF_SQL_TYPE: dict[str, Any] = PYTHON_TYPES | {
    "integer": int,
    "smallint": int,
    "real": float,
    "character varying": str,
    "character": str,
    "name": str,
    "timestamp without time zone": str,
    "time without time zone": str,
    "time with time zone": str,
    "bytea": bytes,
    "jsonb": Any,
    "uuid[]": str,  # psycopg2 returns this type as PostgreSQL's text.
}


def typed_schema(generic: Schema, service: Service, access: Access) -> Schema:
    document = deepcopy(generic)
    document["info"].pop("description", None)
    components = Components(document["components"]["schemas"])
    if "write" in access.scopes and (access.user_id or not access.is_limited):
        _add_events(document, components, _event_classes(service, access))
    if "read" in access.scopes:
        readable = [one.relation for one in sights_of(service, access)]
        tables = {table.name: table for table in service.registry.tables}
        _add_sync(document, components, dict(_add_tables(document, components, readable, tables)))
    return document


def _event_classes(service: Service, access: Access) -> list[type[Event]]:
    parser = service.registry.parser
    classes = set(parser.codec.classes.values())
    if access.is_limited:
        classes = {Voided, Amended, *(parser.codec.classes[name] for name in parser.open_types)}
    return sorted(classes, key=type_name)


def _add_events(document: Schema, components: Components, classes: list[type[Event]]) -> None:
    """Add a schema for each event class. The generic `Event` remains for undeclared types."""

    def schema_of(event_class: type[Event], name: str) -> Schema:
        kind = inspect.type_info(event_class)
        assert isinstance(kind, inspect.StructType)
        return components.record(replace(kind, tag=type_name(event_class)), name, sent=True)

    declared = components.add(
        "DeclaredEvent", lambda _: {"oneOf": [components.add(one.__name__, partial(schema_of, one)) for one in classes]}
    )
    document["components"]["schemas"]["Event"]["properties"]["event_type"]["not"] = {
        "enum": list(map(type_name, classes))
    }
    one = [declared, reference("Event")]
    body = document["paths"]["/api/events"]["post"]["requestBody"]["content"]["application/json"]
    body["schema"] = {"oneOf": [*one, list_of({"oneOf": one})]}


def _add_tables(
    document: Schema, components: Components, readable: list[Relation], tables: dict[str, Table]
) -> Iterator[tuple[str, Schema]]:
    """Add a path for each table, and yield the table's name and the schema of its rows."""
    paths = document["paths"]
    generic = paths[_GENERIC_PATH]["get"]
    options = [one for one in generic["parameters"] if one["name"] not in ("name", "filters", "user_id")]
    operations = Names(one["operationId"] for path in paths.values() for one in path.values())
    for relation in readable:
        columns = dict(_columns(components, relation, table := tables.get(relation.name)))
        properties = columns | {one.name: any_of(columns[one.name], NULL) for one in relation.columns if one.nullable}
        row = components.add(f"{relation.name} Row", object_of(properties) | (described(table.row) if table else {}))
        page = object_of({"items": list_of(row), "next_cursor": any_of({"type": "string"}, NULL)})
        page["properties"]["withheld"] = document["components"]["schemas"]["RowPage"]["properties"]["withheld"]
        content = {"application/json": {"schema": components.add(f"{relation.name} Page", page)}}
        operation = generic | {
            "operationId": operations.new(f"read_{relation.name}_rows"),
            "summary": f"Read the {relation.kind} {relation.name}",
            "parameters": [*_filters(relation, columns, [one["name"] for one in options]), *options],
            "responses": generic["responses"] | {"200": generic["responses"]["200"] | {"content": content}},
        }
        paths[_GENERIC_PATH.format(name=quote(relation.name, safe=""))] = {"get": operation}
        yield relation.name, row


def _add_sync(document: Schema, components: Components, rows: dict[str, Schema]) -> None:
    schemas, tables = document["components"]["schemas"], {}
    deleted = list_of({"type": "string"})
    for name, row in rows.items():
        by_id = components.add(f"{name} Rows", {"type": "object", "additionalProperties": row})
        tables[name] = components.add(f"{name} Changes", object_of({"rows": by_id, "deleted": deleted}))
    schemas["SyncAnswer"]["properties"]["tables"] = components.add("SyncedTables", object_of(tables, required=()))


def _columns(components: Components, relation: Relation, table: Table | None) -> Iterator[tuple[str, Schema]]:
    """The schema of each column's non-NULL values."""
    declared = {one.name: _annotation(table, one) for one in table.columns} if table else {}
    for column in relation.columns:
        place, single = f"{relation.name} {column.name}", re.sub(r"(?<!uuid)\[\]$", "", column.sql_type)
        kind = declared.get(column.name) or inspect.type_info(_OF_SQL_TYPE.get(single, Any))
        schema = (
            {"type": "number", "format": "decimal"} if single == "numeric" else components.of(kind, place, sent=False)
        )
        if single != column.sql_type and schema:  # A view's array can hold NULL.
            schema = list_of(schema if table else any_of(schema, NULL))
        yield column.name, schema


def _annotation(table: Table, column: Column) -> inspect.Type | None:
    """The column's Python type, if it says more than the SQL type. For a plain JSON column, the row class has it."""
    if column.declared is not None:
        return inspect.type_info(column.declared)
    if column.sql_type != "jsonb":
        return None
    with suppress(TypeError, NameError):
        kind = inspect.type_info(get_type_hints(table.row)[column.name])
        members = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
        return next(one for one in members if not isinstance(one, inspect.NoneType))
    return inspect.type_info(dict)


def _filters(relation: Relation, columns: dict[str, Schema], options: list[str]) -> Iterator[Schema]:
    for column in (one for one in relation.columns if one.comparable):
        name, value = column.name, columns[column.name] or {"type": "string"}
        found = {f"{name}.eq" if name in options else name: list_of(value)}
        if column.sql_type not in ("boolean", "uuid") and "$ref" not in value and name != relation.owner:
            found |= {f"{name}.{comparison}": value for comparison in _RANGES}
        if column.nullable:
            found[f"{name}.null"] = {"type": "boolean"}
        yield from ({"name": one, "in": "query", "schema": schema} for one, schema in found.items())
