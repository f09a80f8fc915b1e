"""Reading and writing projectors' rows in bulk: a statement or two per table, whatever the size of the batch."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import starmap

from msgspec.structs import astuple

from models.folding import Change, State
from models.keys import PREFIXES
from models.row import Column, Key, Row, Table
from tasks import arrays
from tasks.database import Statements, Unwritable
from tasks.errors import Problem


def _names(columns: Sequence[Column], alias: str = "") -> str:
    return ", ".join(f'{alias}"{column.name}"' for column in columns)


def _unnested(columns: Sequence[Column]) -> str:
    types = ("text" if column.sql_type.endswith(("]", "jsonb")) else column.sql_type for column in columns)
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
        self.by_key = f"SELECT found.* FROM {_unnested(key)}, LATERAL ({stored} WHERE {same_key} LIMIT 1) found"
        self.by_owner = f'{stored} WHERE "{table.owner}" = ANY(%s::text[])'
        self.insert = (
            f"INSERT INTO {name} ({_names(columns)}) SELECT {', '.join(_cast(columns))} FROM {_unnested(columns)}"
        )
        self.update = f"UPDATE {name} stored SET {assignments} FROM {_unnested(columns)} WHERE {same_key}"
        self.delete = f"DELETE FROM {name} stored USING {_unnested(key)} WHERE {same_key}"


_sql = cache(_Sql)


def _parameters(table: Table, records: Iterable[Sequence[object]]) -> list[str]:
    columns = list(zip(zip(*records, strict=True), table.columns, strict=False))
    try:
        return [arrays.column(values, column.sql_type) for values, column in columns]
    except (TypeError, ValueError, AttributeError, OverflowError, Unwritable) as error:
        raise Unwritable(f"a row of {table.name} cannot be stored: {error}") from None


def load(tx: Statements, table: Table, keys: Collection[Key]) -> dict[Key, Row]:
    if not keys:
        return {}
    rows = list(starmap(table.row, tx.rows(_sql(table).by_key, _parameters(table, keys))))
    return dict(zip(map(table.key_of, rows), rows, strict=True))


def load_owned(tx: Statements, tables: Iterable[Table], ordering_keys: Collection[str]) -> Mapping[str, State]:
    """Every stored row of these ordering keys."""
    states: dict[str, State] = defaultdict(dict)
    for table in tables:
        prefix = PREFIXES[table.owner]
        owners = [key[len(prefix) :] for key in ordering_keys if key.startswith(prefix)]
        try:
            found = tx.rows(_sql(table).by_owner, [arrays.array(owners)])
        except Unwritable as error:
            raise Problem(f"{table.name}: {error}; delete that row, and rebuild") from None
        for row in starmap(table.row, found):
            key = table.key_of(row)
            states[prefix + key[0]].setdefault(table, {})[key] = row
    return states


def write(tx: Statements, changes: Iterable[Change]) -> None:
    """The caller holds the lane's lock, so it knows which rows exist and needs no upsert."""
    by_table: dict[Table, tuple[list[Key], list[Row], list[Row]]] = defaultdict(lambda: ([], [], []))
    for change in changes:
        deleted, updated, inserted = by_table[change.table]
        if change.after is None:
            deleted.append(change.key)
        elif change.table.key_of(change.after) != change.key:
            raise Unwritable(f"a fold changed the key of a row of {change.table.name}; it may write only its own rows")
        else:
            (inserted if change.before is None else updated).append(change.after)
    for table, (deleted, updated, inserted) in by_table.items():
        if deleted:
            tx.run(_sql(table).delete, _parameters(table, deleted))
        if updated:
            tx.run(_sql(table).update, _parameters(table, map(astuple, updated)))
        if inserted:
            tx.run(_sql(table).insert, _parameters(table, map(astuple, inserted)))
