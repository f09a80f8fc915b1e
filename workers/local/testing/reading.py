"""Reading any table or view, with values that the test's process can unpickle."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from psycopg2.extras import register_uuid

from tasks.db.errors import Problem
from tasks.queries import relations
from tasks.runtime.service import Service

_NAME = "SELECT coalesce(to_regclass(quote_ident(%(name)s)), to_regclass(%(name)s))::text"

register_uuid()  # type: ignore[no-untyped-call]


def sql(service: Service, statement: str, parameters: Any, timeout: float) -> list[dict[str, Any]]:
    with service.database.transaction(by_key=False) as tx:
        tx.limit_statements(timeout)
        try:
            cursor = tx.run(statement, parameters)
        except Exception as error:  # In the driver's words, since the engine's advice is for its own statements.
            raise Problem(str(error.__context__ or error).strip()) from None
    names = [column.name for column in cursor.description or ()]
    return [dict(zip(names, map(_plain, row), strict=True)) for row in cursor] if names else []


def rows(service: Service, name: str, columns: Mapping[str, Any], timeout: float) -> list[dict[str, Any]]:
    if not (relation := service.database.value(_NAME, {"name": name})):
        declared = ", ".join(sorted(service.registry.relations))
        raise Problem(f"there is no table or view {name}; the loaded modules declare {declared}")
    key = relations.named(service, name).key if name in service.registry.relations else []
    where = " AND ".join(f"{relations.quoted(one)} IS NOT DISTINCT FROM %s" for one in columns) or "true"
    order = ", ".join(map(relations.quoted, key)) or 'to_jsonb("Row")'
    values = [value.value if isinstance(value, Enum) else value for value in columns.values()]
    return sql(service, f'SELECT * FROM {relation} "Row" WHERE {where} ORDER BY {order}', values, timeout)


def _plain(value: Any) -> Any:
    return bytes(value) if isinstance(value, memoryview) else value
