"""Declaring a rollup: counts, sums, minima and maxima over one table, grouped by some of its columns."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal, localcontext
from typing import Any, NamedTuple, cast

import msgspec

from models.errors import BadDeclaration
from models.projection import lineage
from models.projection.columns import PYTHON_TYPES, Column, is_single
from models.projection.derived import Derived
from models.projection.formulas import (
    EXACT,
    Formula,
    both,
    condition,
    exact_number,
    formula,
    orderable,
    shortened,
    trim_scale,
    trimmed,
)
from models.projection.projector import check_name
from models.projection.row import ONLY_ROW, Key, Row, Table, getter, source_of

_KEY_BYTES = 2400  # The limit for all text in a group's key. An index entry holds 2,704 bytes, and may include sums.
_ZEROS: dict[str | None, tuple[type, Any]] = {"bigint": (int, 0), "numeric": (Decimal, Decimal(0))}


class Extreme(NamedTuple):
    """A column that holds a group's minimum or maximum."""

    value: Formula
    is_maximum: bool

    def among(self, values: Iterable[Any]) -> Any:
        return (max if self.is_maximum else min)((one for one in values if one is not None), default=None)


class Rollup:
    """A table of counts, sums, minima and maxima over another table, with one row for each group.

    A *formula* is a Python expression over the source's columns, given as text. It may use numbers, quoted text,
    `None`, `+`, `-`, `*`, `//` by a whole number, comparisons, `in (...)`, `and`, `or` and `not`. A condition counts as
    1 where it holds. A comparison with NULL is false, except for `is None`. Sums and arithmetic are exact, so they take
    whole numbers and `Decimal` columns, but not floats. A row class can name formulas for its rollups to use as
    columns: `formulas = {"mastered": "interval_days >= 30"}`.

    To annotate a function that takes the rollup's rows, use `the_rollup.Row`.

    Args:
        name: The name of the rollup and of its table.
        of: The source: a row class, a derived table or another rollup.
        by: The columns to group by, which become the table's key. A source row with NULL in one of them is left out.
            Without `by`, the table always has one row, whose key is `only_row`.
        where: A formula that selects the source rows to count.
        count: The name of the column that counts a group's rows. A group with no rows left is deleted, but the one row
            of a rollup without `by` stays, with 0.
        sums: A dict from a column's name to the formula that it sums. NULL adds nothing.
        minima: A dict from a column's name to a formula whose least value it holds, or NULL if no row has a value. It
            works on numbers, dates, times, intervals and text, which is compared by code point.
        maxima: The same for the greatest value.
        indexes: The indexes to create, each as a list of columns.
        views: As for a `Projector`. Means and ranks are views over the sums.
        view_keys: As for a `Projector`.
        shared: As for a `Projector`.
    """

    def __init__(
        self,
        name: str,
        of: "type[Row] | Rollup | Derived",
        *,
        by: Sequence[str] = (),
        where: str = "True",
        count: str = "count",
        sums: Mapping[str, str] | None = None,
        minima: Mapping[str, str] | None = None,
        maxima: Mapping[str, str] | None = None,
        indexes: Sequence[Sequence[str]] = (),
        views: Mapping[str, str] | None = None,
        view_keys: Mapping[str, Sequence[str]] | None = None,
        shared: bool | Collection[str] = False,
    ) -> None:
        self.view_keys, self.shared = view_keys or {}, shared
        self.name, self.source, self.views = name, source_of(f"rollup {name}", of), dict(views or {})
        with self._checking("by"):
            if isinstance(by, str) or not all(str(column).isidentifier() for column in by):
                raise BadDeclaration('write a list of columns, such as by=["item_id"]')
            self.by = {column: self._grouping(column) for column in by}
        self.groups = dict(self.by) or {ONLY_ROW: self._grouping("True")}
        texts = {column: one for column, one in self.groups.items() if one.sql_type == "text" and not one.declared}
        self.groups |= {column: shortened(one, _KEY_BYTES // len(texts)) for column, one in texts.items()}
        with self._checking("where"):
            self.where = condition(formula(self.source, where))
        if isinstance(below := lineage.last_declared.get(self.source), Rollup) and below.exists:
            self.where = both(self.where, below.exists)
        self.sums = {count: formula(self.source, "1")} | self._formulas("sums", sums, exact_number)
        self.extremes = {
            column: Extreme(one, is_maximum=option == "maxima")
            for option, given in (("minima", minima), ("maxima", maxima))
            for column, one in self._formulas(option, given, orderable).items()
        }
        columns = [*self.groups, count, *(sums or ()), *(minima or ()), *(maxima or ())]
        if len(set(columns)) < len(columns):
            raise BadDeclaration(f"rollup {name}: two of its columns have one name")
        for own in (name, *self.sums, *self.extremes, *self.views):
            check_name(own)
        self.table = self._table(indexes)
        self.table.inherits = self._personal_columns
        # A group is set to zero before it is deleted. Triggers on the table skip rows that fail this condition.
        self.exists: Formula | None = (
            Formula("boolean", f'("{count}" > 0)', lambda row: getattr(row, count) > 0) if by else None
        )
        self.tables, self.inputs = [self.table], [self.source]
        self.Row = cast(Any, self.table.row)  # To annotate a function that takes its rows.
        self.Row.__table__, lineage.last_declared[self.table] = self.table, self

    @contextmanager
    def _checking(self, part: str) -> Iterator[None]:
        try:
            yield
        except BadDeclaration as error:
            raise BadDeclaration(f"rollup {self.name}, {part}: {error}") from None

    def _formulas(
        self, option: str, given: Mapping[str, str] | None, check: Callable[[Formula], Formula]
    ) -> dict[str, Formula]:
        if not isinstance(given, Mapping | None):
            raise BadDeclaration(f'rollup {self.name}: write {option}={{"recalls": "total_reviews"}}')
        found = {}
        for column, text in (given or {}).items():
            with self._checking(column):
                found[column] = check(formula(self.source, text))
        return found

    def _grouping(self, column: str) -> Formula:
        if (found := formula(self.source, column)).sql_type is None or not is_single(found.sql_type):
            raise BadDeclaration(f"{column} is not a single value; keep a row for each value, with `<field>_of`")
        as_member = Column(column, found.sql_type, True, found.declared).read if found.declared else None
        return replace(found, of=lambda row: as_member(found.of(row))) if as_member else trimmed(found)

    def _table(self, indexes: Sequence[Sequence[str]]) -> Table:
        columns = tuple(Column(name, str(one.sql_type), False, one.declared) for name, one in self.groups.items())
        columns += tuple(Column(name, str(one.sql_type), False) for name, one in self.sums.items())
        columns += tuple(Column(name, str(one.value.sql_type), True) for name, one in self.extremes.items())
        for index in indexes:
            if isinstance(index, str) or not index or not set(index) <= {one.name for one in columns}:
                raise BadDeclaration(
                    f'rollup {self.name}: {index!r} is no list of its columns; write [["a", "b"], ["c"]]'
                )
        fields: list[Any] = [(one.name, one.kind.python_type) for one in columns[: len(self.groups)]]
        fields += [(name, *_ZEROS[one.sql_type]) for name, one in self.sums.items()]
        fields += [(name, PYTHON_TYPES[str(one.value.sql_type)] | None, None) for name, one in self.extremes.items()]
        row: Any = msgspec.defstruct(self.name, fields, bases=(Row,))
        key = tuple(self.groups)
        return Table(row, self.name, columns, key, getter(key), (), tuple(map(tuple, indexes)), (), self.source)

    def _personal_columns(self) -> list[str]:
        """The columns whose formula reads a personal column. Even a sum reveals the value if a group has one row."""
        formulas = self.groups | self.sums | {name: one.value for name, one in self.extremes.items()}
        return [name for read in self.source.personal for name, one in formulas.items() if f'"{read}"' in one.sql]

    @property
    def counted(self) -> str:
        """The SQL condition for the rows that count."""
        return " AND ".join([self.where.sql, *(f"{one.sql} IS NOT NULL" for one in self.groups.values())])

    def group_of(self, row: Row) -> Key | None:
        """The key of a source row's group, or None if the row fails `where` or has NULL in a grouping column."""
        group = tuple(one.of(row) for one in self.groups.values()) if self.where.of(row) else (None,)
        return None if None in group else group

    def rows_of(self, rows: Iterable[Row]) -> dict[Key, Row]:
        """Compute the rollup's rows from these source rows, as the database does with GROUP BY."""
        members: dict[Key, list[Row]] = {} if self.by else {(True,): []}
        for row in rows:
            if (group := self.group_of(row)) is not None:
                members.setdefault(group, []).append(row)
        return {group: self.row_of(group, own) for group, own in members.items()}

    def row_of(self, group: Key, members: Collection[Row]) -> Row:
        with localcontext(EXACT):
            sums = [sum(filter(None, map(one.of, members)), _ZEROS[one.sql_type][1]) for one in self.sums.values()]
        extremes = [one.among(map(one.value.of, members)) for one in self.extremes.values()]
        return self.table.row(*group, *map(trim_scale, sums), *extremes)
