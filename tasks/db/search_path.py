"""Refusing a `search_path` under which the read models' names would resolve to other tables, or to none.

Each read model has `MARK` in its comment, so the catalog shows where they are, even after a schema is renamed.
"""

from collections.abc import Collection
from typing import NamedTuple

from tasks.db.catalog import MARK
from tasks.db.database import Statements
from tasks.db.errors import Problem

# For each name: the schemas that have such a read model, and the schema in which this session finds the name.
_PLACES = """
    SELECT relname, array_agg(relnamespace::regnamespace::text ORDER BY relnamespace::regnamespace::text),
           (SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass(quote_ident(own.relname)))
    FROM pg_description JOIN pg_class own ON own.oid = objoid
    WHERE objoid >= 16384 AND classoid = 'pg_class'::regclass AND objsubid = 0 AND starts_with(description, %s)
    GROUP BY 1 ORDER BY 1
"""
_FIRST_SCHEMA = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE relname = 'event_gaps_view'"


class _Place(NamedTuple):
    name: str
    schemas: list[str]
    found_in: str | None


def check(tx: Statements, declared: Collection[str]) -> None:
    """Raise `Problem` if this session would not find the declared read models.

    If a table is in two schemas, the copy in the first migration's schema counts. A retired table may be anywhere.
    """
    places = _places(tx)
    finds_none = not any(one.found_in in one.schemas for one in places)
    for place in places:
        if (finds_none or place.name in declared) and (
            place.found_in not in place.schemas
            or (len(place.schemas) > 1 and place.found_in not in tx.values(_FIRST_SCHEMA))
        ):
            raise _refusal(tx, place)


def check_for_migration(tx: Statements) -> None:
    """A stricter `check`, because an erasure must find every table, and new tables must join the existing ones."""
    for place in (places := _places(tx)):
        if place.schemas != [place.found_in]:
            raise _refusal(tx, place)
    schemas = sorted({one.schemas[0] for one in places}) or tx.values(_FIRST_SCHEMA)
    if not (current := tx.value("SELECT quote_ident(current_schema())")) and not schemas:
        raise Problem(f"{_path(tx)}, which has no schema that exists and on which the role has USAGE")
    if schemas and current not in schemas:
        raise Problem(
            f"the read models are in the schema {schemas[0]}, but {_path(tx)}, which would create new tables in "
            f"{current or 'no schema'}; {_advice(schemas[0])}"
        )


def _places(tx: Statements) -> list[_Place]:
    return [_Place(*row) for row in tx.rows(_PLACES, [MARK])]


def _refusal(tx: Statements, place: _Place) -> Problem:
    name, schemas = place.name, place.schemas
    if len(schemas) > 1:
        return Problem(
            f"{name} is in the schemas {' and '.join(schemas)}, so its rows may be split; give every process one "
            "search_path, drop the read models in the other schema, and run `projections migrate` and "
            "`projections rebuild`"
        )
    found = f"finds {place.found_in}.{name} first" if place.found_in else "does not find it"
    return Problem(
        f"{name} is in the schema {schemas[0]}, but {_path(tx)}, which {found}; {_advice(schemas[0])}. "
        f"If the table is retired, remove its comment '{MARK}'"
    )


def _path(tx: Statements) -> str:
    return f"this process's search_path is {tx.value('SHOW search_path')}"


def _advice(schema: str) -> str:
    return (
        f"put {schema} first, in the options of DATABASE_URL or with ALTER ROLE ... SET search_path, "
        "and see that the role has USAGE on it"
    )
