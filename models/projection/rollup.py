"""Declaring a rollup: counts and sums over one projector's table, grouped by some of its columns."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import msgspec

from models.errors import BadDeclaration
from models.projection import lineage
from models.projection.formulas import Formula, condition, formula, shortened, whole_number
from models.projection.projector import check_name
from models.projection.row import PYTHON_TYPES, Column, Key, Row, Table, getter, source_of

_ONLY_ROW = "only_row"  # The key of a rollup that has one group.
_KEY_BYTES = 2400  # For all the text in a group's key. An index entry holds 2,704, with the sums that may be in it.


class Rollup:
    """A table with a row for each group. docs/rollups.md explains each option."""

    def __init__(
        self,
        name: str,
        of: "type[Row] | Rollup",
        *,
        by: Sequence[str] = (),
        where: str = "True",
        count: str = "count",
        sums: Mapping[str, str] | None = None,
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
            self.groups = {column: self._grouping(column) for column in by} or {_ONLY_ROW: self._grouping("True")}
        texts = {column: one for column, one in self.groups.items() if one.sql_type == "text"}
        self.groups |= {column: shortened(one, _KEY_BYTES // len(texts)) for column, one in texts.items()}
        with self._checking("where"):
            self.where = condition(formula(self.source, where))
        self.sums = {count: formula(self.source, "1")}
        if not isinstance(sums, Mapping | None):
            raise BadDeclaration(f'rollup {name}: write sums={{"recalls": "total_reviews"}}')
        for column, text in (sums or {}).items():
            with self._checking(column):
                self.sums[column] = whole_number(formula(self.source, text))
        if len({*self.groups, *self.sums}) < len(self.groups) + 1 + len(sums or ()):
            raise BadDeclaration(f"rollup {name}: two of its columns have one name")
        for own in (name, *self.sums, *self.views):
            check_name(own)
        self.table = self._table(indexes)
        self.tables, self.inputs = [self.table], [self.source]
        self.Row = cast(Any, self.table.row)  # To annotate a function that takes its rows.
        self.Row.__table__, lineage.last_declared[self.table] = self.table, self

    @contextmanager
    def _checking(self, part: str) -> Iterator[None]:
        try:
            yield
        except BadDeclaration as error:
            raise BadDeclaration(f"rollup {self.name}, {part}: {error}") from None

    def _grouping(self, column: str) -> Formula:
        if (found := formula(self.source, column)).sql_type in (None, "text[]", "bigint[]", "jsonb"):
            raise BadDeclaration(f"{column} is not a single value; keep a row for each value, with `<field>_of`")
        return found

    def _table(self, indexes: Sequence[Sequence[str]]) -> Table:
        columns = tuple(Column(name, str(one.sql_type), False) for name, one in (self.groups | self.sums).items())
        for index in indexes:
            if isinstance(index, str) or not index or not set(index) <= {*self.groups, *self.sums}:
                raise BadDeclaration(
                    f'rollup {self.name}: {index!r} is no list of its columns; write [["a", "b"], ["c"]]'
                )
        fields: list[Any] = [(one.name, PYTHON_TYPES[one.sql_type]) for one in columns[: len(self.groups)]]
        fields += [(name, int, 0) for name in self.sums]
        row: Any = msgspec.defstruct(self.name, fields, bases=(Row,))
        key = tuple(self.groups)
        return Table(row, self.name, columns, key, getter(key), (), tuple(map(tuple, indexes)), (), self.source)

    @property
    def counted(self) -> str:
        """The SQL condition for the rows that count."""
        return " AND ".join([self.where.sql, *(f"{one.sql} IS NOT NULL" for one in self.groups.values())])

    def totals(self, rows: Iterable[Row]) -> dict[Key, dict[str, int]]:
        """What the database computes with GROUP BY. A row with NULL in a grouping column is left out."""
        found: dict[Key, dict[str, int]] = {}
        for row in filter(self.where.of, rows):
            if None not in (group := tuple(one.of(row) for one in self.groups.values())):
                sums = found.setdefault(group, dict.fromkeys(self.sums, 0))
                for name, one in self.sums.items():
                    sums[name] += one.of(row) or 0
        return found
