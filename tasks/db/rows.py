"""Reading and writing projectors' rows in bulk: one statement reads each table, and one statement writes them all."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from msgspec.msgpack import encode
from msgspec.structs import astuple

from models.errors import storable
from models.events.concealing import conceal, masked_text
from models.projection.changes import Change, State
from models.projection.columns import Column
from models.projection.row import Key, Row, Table
from models.projection.uniqueness import Unique
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.db.errors import Problem, Unwritable, without_values
from tasks.db.prepared import Frequent


def _names(columns: Sequence[Column], alias: str = "") -> str:
    return ", ".join(f'{alias}"{column.name}"' for column in columns)


def _unnested(columns: Sequence[Column]) -> str:
    types = (column.sql_type if column.is_single else "text" for column in columns)
    return f"unnest({', '.join(f'%s::{sql_type}[]' for sql_type in types)}) AS sent ({_names(columns)})"


def _cast(columns: Sequence[Column]) -> list[str]:
    return [f'sent."{column.name}"::{column.sql_type}' for column in columns]


class _Sql:
    def __init__(self, table: Table) -> None:
        name, columns = f'"{table.name}"', table.columns
        key, rest = columns[: len(table.key)], columns[len(table.key) :]
        same_key = " AND ".join(f'stored."{column.name}" = sent."{column.name}"' for column in key)
        assignments = ", ".join(f'"{column.name}" = {value}' for column, value in zip(rest, _cast(rest), strict=True))
        stored = f"SELECT {_names(columns, 'stored.')} FROM {name} stored"
        found = f"LATERAL ({stored} WHERE {same_key} LIMIT 1) found"
        self.by_key = Frequent(f"SELECT found.* FROM {_unnested(key)}, {found}")
        self.by_owner = f'{stored} WHERE "{table.owner}" = ANY(%s::text[])'
        self.insert = (
            f"INSERT INTO {name} ({_names(columns)}) SELECT {', '.join(_cast(columns))} FROM {_unnested(columns)}"
        )
        self.update = f"UPDATE {name} stored SET {assignments} FROM {_unnested(columns)} WHERE {same_key}"
        self.delete = f"DELETE FROM {name} stored USING {_unnested(key)} WHERE {same_key}"


_sql = cache(_Sql)


def _parameters(table: Table, records: Iterable[Sequence[object]], of: Sequence[Column] = ()) -> list[str]:
    columns = list(zip(zip(*records, strict=True), of or table.columns, strict=False))
    try:
        return [arrays.column(values, column.sql_type) for values, column in columns]
    except (TypeError, ValueError, AttributeError, OverflowError, Unwritable) as error:
        raise Unwritable(f"a row of {table.name} cannot be stored: {error}") from None


def as_relation(table: Table, records: Sequence[Sequence[object]], name: str) -> tuple[str, dict[str, str]]:
    """SQL that selects these rows or keys as `write` would store them, and its parameters, named after `name`."""
    values = _parameters(table, records) or ["{}"] * len(table.columns)
    parameters, columns = {f"{name}_{at}": one for at, one in enumerate(values)}, table.columns[: len(values)]
    sent = _unnested(columns) % tuple(f"%({one})s" for one in parameters)
    # A join, because like a table, and unlike a subquery, it may stand with or without an alias.
    return f"((SELECT {', '.join(_cast(columns))} FROM {sent}) typed CROSS JOIN (SELECT) one)", parameters


def load(tx: Statements, table: Table, keys: Collection[Key]) -> dict[Key, Row]:
    return _by_key(table, tx.rows(_sql(table).by_key, _parameters(table, keys))) if keys else {}


def load_under(tx: Statements, table: Table, prefixes: Collection[Key], most: int | None = None) -> dict[Key, Row]:
    """The rows whose keys start with one of these prefixes, in the prefixes' order. All must have one length."""
    if not prefixes:
        return {}
    key = table.columns[: len(next(iter(prefixes)))]
    own = f'FROM "{table.name}" stored WHERE ({_names(key, "stored.")}) = ({_names(key, "sent.")}) OFFSET 0'
    sql = f"SELECT found.* FROM {_unnested(key)}, LATERAL (SELECT {_names(table.columns, 'stored.')} {own}) found"
    return _by_key(table, tx.rows(Frequent(f"{sql} LIMIT {most or 'ALL'}"), _parameters(table, prefixes)))


def load_plain(tx: Statements, table: Table, keys: Collection[Key]) -> list[dict[str, Any]]:
    """The rows as dicts of stored values, without converting them to their row class."""
    return tx.records(_sql(table).by_key, _parameters(table, keys)) if keys else []


def load_owned(tx: Statements, tables: Iterable[Table], ordering_keys: Collection[str]) -> State:
    """Every stored row of these ordering keys."""
    state = {}
    for table in tables:
        try:
            state[table] = _by_key(table, tx.rows(_sql(table).by_owner, [arrays.array(table.owners_in(ordering_keys))]))
        except Unwritable as error:
            raise Problem(f"{table.name}: {error}; delete that row, and rebuild") from None
    return state


def has_any(tx: Statements, entries: Iterable[Unique]) -> bool:
    """Whether any of these values is already taken in its unique index."""
    by_index = defaultdict(list)
    for entry in entries:
        by_index[entry.table, entry.names].append(entry.values)
    for (table, names), records in by_index.items():
        columns = [next(column for column in table.columns if column.name == name) for name in names]
        same = f"({_names(columns, 'stored.')}) = ({', '.join(_cast(columns))})"
        sql = (
            f'SELECT FROM {_unnested(columns)}, LATERAL (SELECT FROM "{table.name}" stored WHERE {same} LIMIT 1) found'
        )
        if tx.rows(f"{sql} LIMIT 1", _parameters(table, records, columns)):
            return True
    return False


def load_after(tx: Statements, table: Table, key: Key | None, limit: int) -> dict[Key, Row]:
    """A page of all the table's rows, in the order of their keys."""
    names = _names(table.columns[: len(table.key)])
    parts = key and tuple(arrays.text(part, one.sql_type) for part, one in zip(key, table.columns, strict=False))
    after = "true" if key is None else f"({names}) > %(key)s"
    page = f'SELECT {_names(table.columns)} FROM "{table.name}" WHERE {after} ORDER BY {names} LIMIT %(limit)s'
    return _by_key(table, tx.rows(page, {"key": parts, "limit": limit}))


def _by_key(table: Table, found: Iterable[tuple[object, ...]]) -> dict[Key, Row]:
    return {table.key_of(row): row for row in table.rows_of(found)}


def write(tx: Statements, changes: Sequence[Change], max_bytes: int) -> None:
    """Write the changes. The caller holds the lane's lock, so it knows which rows exist and needs no upsert."""
    try:
        _write(tx, changes, max_bytes)
    except Unwritable as error:
        tables = {table for table in {one.table for one in changes} if table.personal}
        conceal(error, [one.table.personal_values(one.before, one.after) for one in changes if one.table in tables])
        if tables:  # PostgreSQL writes values in its own way, and may quote those of another row.
            error.args = (without_values(str(error), {name for table in tables for name in table.personal}),)
            error.args = (masked_text(error),)
        raise


def _write(tx: Statements, changes: Iterable[Change], max_bytes: int) -> None:
    by_table: dict[Table, tuple[list[Key], list[Row], list[Row]]] = defaultdict(lambda: ([], [], []))
    for change in changes:
        deleted, updated, inserted = by_table[change.table]
        if change.after is None:
            deleted.append(change.key)
        elif change.table.key_of(change.after) != change.key:
            raise Unwritable(f"a fold changed the key of a row of {change.table.name}; it may write only its own rows")
        else:
            (inserted if change.before is None else updated).append(change.after)
    statements, parameters = list[str](), list[str]()
    for table, (deleted, updated, inserted) in by_table.items():
        written = [*updated, *inserted]
        for _, error in refused_values(table, written):
            raise error
        _check_size(table, written, max_bytes)
        sql = _sql(table)
        kinds = {sql.delete: deleted, sql.update: [*map(astuple, updated)], sql.insert: [*map(astuple, inserted)]}
        for statement, records in kinds.items():
            if records:
                statements.append(statement)
                parameters += _parameters(table, records)
    if statements:
        tx.run(_together(statements, in_order=any(table.unique for table in by_table)), parameters)
    for table, (deleted, _, _) in by_table.items():
        if load(tx, table, deleted):
            raise Unwritable(f"a row of {table.name} was not deleted, because a trigger, rule or policy skipped it")


def _together(statements: Sequence[str], *, in_order: bool) -> str:
    """Combine the writes into one statement, unless they must run `in_order`.

    Triggers run at the end of a statement, so a single statement holds a rollup's lock only briefly. But its parts run
    in no fixed order, and a unique value must be given up before another row takes it.
    """
    if len(statements) == 1:
        return Frequent(statements[0])
    if in_order:
        return "; ".join(statements)
    return Frequent(f"WITH {', '.join(f'part_{number} AS ({sql})' for number, sql in enumerate(statements))} SELECT")


def refused_values(table: Table, written: Collection[Row]) -> Iterator[tuple[Row, Unwritable]]:
    """Each row with a value that PostgreSQL would take but not give back, and the error that `write` raises for it."""
    for column in table.checked:
        for row in written:
            if refusal := column.refusal(getattr(row, column.name)):
                error = Unwritable(storable(f"{table.name}.{column.name} {refusal}"))
                conceal(error, table.personal_values(row))
                yield row, error


def _check_size(table: Table, written: list[Row], max_bytes: int) -> None:
    """Refuse an oversized row before it is copied several times into a statement."""
    with suppress(TypeError, ValueError, OverflowError):  # `_parameters` reports a value that cannot be encoded.
        if len(encode(written)) > max_bytes and (size := max(len(encode(row)) for row in written)) > max_bytes:
            raise Unwritable(f"a row of {table.name} has {size:,} bytes, and MAX_ROW_BYTES is {max_bytes:,}")
