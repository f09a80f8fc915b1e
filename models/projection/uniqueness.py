"""Decides whether events can share one write under a unique index, and still be judged as if written one by one.

The index sees only the final rows of a write. It therefore misses a conflict over a value that one event takes and a
later event gives up.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from models.projection.binding import Rows
from models.projection.changes import Change
from models.projection.driver import Decoded, Driver
from models.projection.row import Key, Row, Table


class NotTogether(Exception):
    """These events must be applied in smaller groups. It is never raised for a single event."""


class Unique(NamedTuple):
    """An entry of a unique index."""

    table: Table
    names: tuple[str, ...]
    values: tuple[Hashable, ...]
    exact: bool  # False if a list or a document is given by its `repr`.


def checked_one_by_one(driver: Driver, decoded: Iterable[Decoded], passing: set[Unique]) -> Iterator[Decoded]:
    """Yield events to `driver.apply`, and raise `NotTogether` if two of them use the same unique value.

    `passing` collects the values that a row takes and then gives up. The caller checks that no stored row has them.
    """
    takers: dict[Unique, Key] = {}
    for pair in decoded:
        keys = [(table, key) for table, own in driver.touched([pair]).items() if table.unique for key in own]
        before = {(one, key) for table, key in keys for one in _entries(table, _current(driver.rows[table], key))}
        yield pair
        after = {(one, key) for table, key in keys for one in _entries(table, _current(driver.rows[table], key))}
        if any(one in takers and (takers[one] != key or not one.exact) for one, key in before ^ after):
            raise NotTogether
        passing.update(one for one, _ in before - after if one in takers)
        takers.update(after - before)


def hands_over(changes: Iterable[Change]) -> bool:
    """Whether one of the rows takes a value that another gives up."""
    taken, freed = set[Unique](), set[Unique]()
    for change in changes:
        before, after = _entries(change.table, change.before), _entries(change.table, change.after)
        taken |= after - before
        freed |= before - after
    return not taken.isdisjoint(freed)


def _hashable(value: object) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return repr(value)
    return value


def _current(rows: Rows, key: Key) -> Row | None:
    """The row as it is now. It is not copied, because a failure to copy must be raised in the fold."""
    return rows.get(key) or (None if key in rows.deleted else rows.stored.get(key))


def _entries(table: Table, row: Row | None) -> set[Unique]:
    found = set[Unique]()
    for names in table.unique if row else ():
        if None not in (values := [getattr(row, name) for name in names]):
            plain = tuple(map(_hashable, values))
            found.add(Unique(table, names, plain, list(plain) == values))
    return found
