"""Sets of rows, and the differences between two of them."""

from collections.abc import Collection, Iterator, Mapping
from operator import ne
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from models.projection.row import Key, Row, Table

State = Mapping[Table, dict[Key, Row]]


class Change(Struct, gc=False):
    """One row before and after a change. Either side is None if the row does not exist then."""

    table: Table
    key: Key
    before: Row | None
    after: Row | None

    @property
    def ordering_key(self) -> str:
        return self.table.ordering_key(self.key)

    def columns(self) -> list[tuple[str, Any, Any]]:
        """Each column that differs, with its value before and after. A row that does not exist has its defaults."""
        before, after = (astuple(row or self.table.row(*self.key)) for row in (self.before, self.after))
        values = list(zip(self.table.columns, before, after, strict=True))[len(self.key) :]
        return [(column.name, old, new) for column, old, new in values if column.differs(old, new)]


class Steps(Struct):
    """The states that a row passes through within one write, as JSON.

    Each state comes with the position of the event that caused it, or with 0 if that event is history.
    """

    table: Table
    key: Key
    before: Row | None
    states: list[tuple[int, str]]


def differences(stored: State, folded: State, *, exact: bool = False) -> Iterator[Change]:
    """The changes that turn `stored` into `folded`. Writes pass `exact`, under which 1.5 differs from 1.50."""
    for table in {**stored, **folded}:
        before, after, differs = stored.get(table, {}), folded.get(table, {}), table.differs if exact else ne
        yield from (Change(table, key, old, row) for key, row in after.items() if differs(old := before.get(key), row))
        yield from (Change(table, key, row, None) for key, row in before.items() if key not in after)


def owned_by(state: State, ordering_keys: Collection[str]) -> State:
    """The part of the state that belongs to these ordering keys."""
    owners = {table: table.owners_in(ordering_keys) for table in state}
    return {table: {key: row for key, row in rows.items() if key[0] in owners[table]} for table, rows in state.items()}
