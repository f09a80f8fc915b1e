"""Finding the source rows that an entry or a check covers, and loading the function's inputs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

from models.projection import lineage
from models.projection.changes import State
from models.projection.derived import Derived, matched
from models.projection.rollup import Rollup
from models.projection.row import Key, Row, Table
from tasks.db import arrays, rows
from tasks.db.database import Statements
from tasks.db.errors import Problem, Unwritable
from tasks.db.row_tables import Index, listed
from tasks.derived import keys
from tasks.derived.owed import Place


@dataclass(frozen=True)
class Span:
    """A range of source keys. The default is all of them."""

    after: str | None = None
    through: str | None = None
    owners: Sequence[str] | None = None


def page(tx: Statements, derived: Derived, span: Span, limit: int) -> list[str]:
    """The span's first keys that have a source row or a derived row. Reading both tables finds orphaned rows."""
    source, names = derived.source, listed(derived.source.key)
    conditions = [
        *([f"({names}) > ({keys.parts_in_sql(source, '%(after)s', source.key)})"] if span.after else ()),
        *([f"({names}) <= ({keys.parts_in_sql(source, '%(through)s', source.key)})"] if span.through else ()),
        *([f'"{source.owner}" = ANY(%(owners)s::text[])'] if span.owners is not None else ()),
    ]
    first = f"WHERE {' AND '.join(conditions) or 'true'} ORDER BY {names} LIMIT {limit}"
    both = " UNION ".join(f'(SELECT DISTINCT {names} FROM "{one.name}" {first})' for one in (source, derived.table))
    sql = f'SELECT {keys.in_sql(source)} FROM ({both}) "Keys" ORDER BY {names} LIMIT {limit}'
    return tx.values(sql, vars(span) | {"owners": arrays.array(span.owners or ())})


def spans(tx: Statements, derived: Derived, size: int) -> list[Span]:
    """Splits all keys into spans of about `size` source rows."""
    source, names = derived.source, listed(derived.source.key)
    numbered = f'SELECT {names}, row_number() OVER (ORDER BY {names}) "Place" FROM "{source.name}"'
    edges = tx.values(
        f'SELECT {keys.in_sql(source)} FROM ({numbered}) "Keys" WHERE "Place" % {size} = 0 ORDER BY "Place"'
    )
    return list(map(Span, [None, *edges], [*edges, None]))


def _order(derived: Derived, looked_up: Table) -> tuple[str, ...]:
    """The columns that order the source rows which look up one row."""
    return tuple(name for name in derived.source.key if name not in looked_up.key)


def indexes(derived: Derived) -> list[Index]:
    """The indexes that the source needs, besides its primary key, to find the rows that look up a given row."""
    source = derived.source
    return [
        Index(source, (*names, *order), unique=False)
        for table in derived.inputs[1:]
        if (order := _order(derived, table))
        and (names := matched(table))
        and set(names) != set(source.key[: len(names)])
    ]


def looks_up(table: Table, key: str) -> str:
    """A SQL condition that a source row looks up the row of `table` whose JSON key is the expression `key`."""
    names = matched(table)
    return f"({listed(names)}) = ({keys.parts_in_sql(table, key, names)})" if names else "true"


@cache
def _dependants_query(derived: Derived, table: Table) -> str:
    source, order = derived.source, _order(derived, table) or derived.source.key
    names, wanted = listed(order), looks_up(table, '"Key"')
    own = f'SELECT {listed(source.key)} FROM "{source.name}" WHERE {wanted}'
    later = f"""({names}) > ({keys.parts_in_sql(source, '"After"', order)})"""
    return f"""
        SELECT ARRAY(
            SELECT {keys.in_sql(source)} FROM (
                ({own} AND "After" IS NULL ORDER BY {names} LIMIT %(limit)s)
                UNION ALL ({own} AND "After" IS NOT NULL AND {later} ORDER BY {names} LIMIT %(limit)s)
            ) "Found" ORDER BY {names}
        ) FROM unnest(%(keys)s::text[], %(afters)s::text[]) WITH ORDINALITY "Sent" ("Key", "After", "Place")
        ORDER BY "Place"
    """


def dependants(
    tx: Statements, derived: Derived, table: Table, wanted: Sequence[tuple[str, str | None]], limit: int
) -> list[list[str]]:
    """For each pair of a key of `table` and a cursor, the keys of the next source rows that look that row up."""
    sent, afters = arrays.columns(wanted)
    return tx.values(_dependants_query(derived, table), {"keys": sent, "afters": afters, "limit": limit})


def load(tx: Statements, derived: Derived, source_keys: Collection[Key]) -> State:
    """The source rows that exist, and the rows that they look up."""
    found = _load(tx, derived.source, source_keys)
    return {derived.source: found, **looked_up(tx, derived, found.values())}


def places(derived: Derived, state: State, key: Key) -> list[Place]:
    """The source row, and the rows that it looks up, whether they exist or not."""
    source = state[derived.source].get(key)
    return list(enumerate([key, *(one.key_of(source) for one in derived.lookups if source)]))


def looked_up(tx: Statements, derived: Derived, sources: Collection[Row]) -> dict[Table, dict[Key, Row]]:
    return {
        one.table: _load(tx, one.table, [key for key in set(map(one.key_of, sources)) if None not in key])
        for one in derived.lookups
    }


def _load(tx: Statements, table: Table, wanted: Collection[Key]) -> dict[Key, Row]:
    """Leaves out a rollup's groups whose count is below 1, which can exist while it is being filled."""
    try:
        found = rows.load(tx, table, wanted)
    except Unwritable:
        raise Problem(f"a row of {table.name} cannot be read; `projections verify` names it") from None
    exists = maker.exists if isinstance(maker := lineage.last_declared.get(table), Rollup) else None
    return {key: row for key, row in found.items() if exists.of(row)} if exists else found
