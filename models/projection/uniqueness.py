"""Which events may be written together under a unique index, with the verdicts that they would get one at a time.

The index sees only where a write ends. So it misses a clash over a value that one event takes and a later one gives up.
"""

from collections.abc import Hashable, Iterable, Iterator

from models.projection.changes import Change
from models.projection.driver import Decoded, Driver
from models.projection.row import Row, Table


class NotTogether(Exception):
    """These events must be applied in smaller runs. It is never raised for one event."""


def in_turn(driver: Driver, decoded: Iterable[Decoded]) -> Iterator[Decoded]:
    """For `driver.apply`. It watches the unique values as each event is folded."""
    taken = set[Hashable]()
    for pair in decoded:
        keys = [(table, key) for table, own in driver.keys([pair]).items() if table.unique for key in own]
        before = _values((table, driver.rows[table].existing(key)) for table, key in keys)
        yield pair
        after = _values((table, driver.rows[table].existing(key)) for table, key in keys)
        if not taken.isdisjoint(before - after):
            raise NotTogether
        taken |= after - before


def hands_over(changes: Iterable[Change]) -> bool:
    """Whether one of the rows takes a value that another gives up."""
    taken, freed = set[Hashable](), set[Hashable]()
    for change in changes:
        before, after = (_values([(change.table, row)]) for row in (change.before, change.after))
        taken |= after - before
        freed |= before - after
    return not taken.isdisjoint(freed)


def _values(rows: Iterable[tuple[Table, Row | None]]) -> set[Hashable]:
    found = (
        (table, names, [getattr(row, name) for name in names]) for table, row in rows if row for names in table.unique
    )
    return {
        (table, names, *(value if isinstance(value, Hashable) else repr(value) for value in values))
        for table, names, values in found
        if None not in values
    }
