"""Declaring a derived table: a pure function from one row, and from rows that it looks up, to any number of rows."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import EnumType
from inspect import isasyncgenfunction, iscoroutinefunction, isfunction, signature
from types import NoneType
from typing import Any, TypedDict, Unpack, get_args, get_origin, get_type_hints, overload

from models.errors import BadDeclaration
from models.events.calendar import Calendar
from models.events.concealing import conceal
from models.projection import lineage
from models.projection.changes import State
from models.projection.columns import Column, alternatives
from models.projection.projector import check_name
from models.projection.row import ONLY_ROW, Key, Row, Table, getter, is_row_class, table_of

MAX_ROWS_PER_SOURCE = 10_000

Inputs = Sequence[Row | None]  # A source row, and the row that each lookup found.


@dataclass(frozen=True)
class Lookup:
    table: Table
    key_of: Callable[[Row], Key]  # From a source row to the key that it looks up. A key with None finds no row.
    required: bool


@dataclass(eq=False)
class Derived:
    """What `@derived` returns. Its `name` is that of its table, and `derived` describes the options."""

    function: Callable[..., Any]
    _: KW_ONLY
    version: int = 1
    time_limit: float = 2.0
    views: Mapping[str, str] = field(default_factory=dict)
    view_keys: Mapping[str, Sequence[str]] = field(default_factory=dict)
    shared: bool | Collection[str] = False

    def __post_init__(self) -> None:
        function = self.function
        if not isfunction(function) or iscoroutinefunction(function) or isasyncgenfunction(function):
            raise BadDeclaration("put @derived, or @derived(version=2), above a plain function with no async")
        try:
            self._read_signature()
            self._check_keys()
            self._check_options()
        except (BadDeclaration, NameError) as error:
            advice = "; define or import it above the function" if isinstance(error, NameError) else ""
            raise BadDeclaration(f"{function.__name__}: {error}{advice}") from None
        self.name, self.tables = self.table.name, [self.table]
        self.inputs = [self.source, *(one.table for one in self.lookups)]
        self.table.build_on(self.source)
        self.table.inherits = lambda: [name for table in self.inputs for name in table.personal]
        lineage.last_declared[self.table] = self

    def _read_signature(self) -> None:
        hints = get_type_hints(self.function)
        taken = [hints.get(name) for name in signature(self.function).parameters]
        self.takes_calendar = taken[-1:] == [Calendar]
        taken = taken[:-1] if self.takes_calendar else taken
        tables = [table for table in map(_table_in, taken) if table]
        if not taken or len(set(tables)) < len(taken) or not is_row_class(taken[0]):
            raise BadDeclaration(
                "it must take its source row, then any rows to look up, then optionally a Calendar; annotate each row "
                "with another subclass of Row, or with `a_rollup.Row`, and add `| None` to a lookup that may be missing"
            )
        self.source = tables[0]
        self.lookups = [
            Lookup(table, _key_getter(table), is_row_class(hint))
            for table, hint in zip(tables[1:], taken[1:], strict=True)
        ]
        given = hints.get("return")
        is_many = isinstance(many := get_origin(given), type) and issubclass(many, Iterable)
        if not (table := _table_in(get_args(given)[0] if is_many else given)):
            raise BadDeclaration("annotate what it gives with one subclass of Row, as in `-> Iterator[Badge]`")
        self.table = table

    def _check_keys(self) -> None:
        source, row = self.source, self.table.row.__name__
        if (maker := lineage.last_declared.get(self.table)) and not isinstance(maker, Derived):
            raise BadDeclaration(f"{row} is written by {maker.name}; give the derived table a row class of its own")
        width = len(source.key)
        if self.table.key[:width] != source.key or self.table.columns[:width] != source.columns[:width]:
            raise BadDeclaration(
                f"the key of {row} must start with that of {source.row.__name__}, ({', '.join(source.key)}), with "
                "the same types and no defaults. To combine several rows into one, put a Rollup on top"
            )
        if self.table.unique:
            raise BadDeclaration(f"{row} cannot have `unique`, since the row that wins would depend on the order")
        types = {column.name: _key_type(column) for column in source.columns} | {ONLY_ROW: "boolean"}
        for table in (one.table for one in self.lookups):
            for column in table.columns[: len(table.key)]:
                if types.get(column.name) != (kind := _key_type(column)):
                    raise BadDeclaration(
                        f"{table.row.__name__} is looked up by its key, but {source.row.__name__} has no column "
                        f"{column.name} of {kind}; add one, or derive a table that has it first"
                    )

    def _check_options(self) -> None:
        if type(self.version) is not int or not 0 < self.version < 2**31:
            raise BadDeclaration(f"version must be a whole number above 0, not {self.version!r}")
        if not isinstance(self.time_limit, int | float) or not 0 < self.time_limit <= 60:
            raise BadDeclaration(f"time_limit must be seconds above 0, up to 60, not {self.time_limit!r}")
        if not isinstance(self.views, Mapping):
            raise BadDeclaration('write views={"name": "SELECT ..."}')
        for name in self.views:
            check_name(name)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.function(*arguments, **named)

    def inputs_of(self, source: Row | None, state: State) -> Inputs:
        if source is None:
            return [None] * len(self.inputs)
        return [source, *[state[one.table].get(one.key_of(source)) for one in self.lookups]]

    def conceal(self, error: BaseException, inputs: Inputs) -> None:
        conceal(error, [table.personal_values(row) for table, row in zip(self.inputs, inputs, strict=True)])

    def rows_of(self, inputs: Inputs, calendar: Calendar) -> dict[Key, Row]:
        """Call the function for one source row. It gets copies, because other source rows look up the same rows."""
        if (source := inputs[0]) is None:
            return {}
        arguments: list[Row | None] = [self.source.copy(source)]
        for at, lookup in enumerate(self.lookups, 1):
            if (row := inputs[at]) is None and lookup.required:
                return {}
            arguments.append(row and lookup.table.copy(row))
        given = self.function(*arguments, calendar) if self.takes_calendar else self.function(*arguments)
        table, own = self.table, self.source.key_of(source)
        rows: dict[Key, Row] = {}
        for count, row in enumerate((given,) if isinstance(given, Row) else given or ()):
            if count == MAX_ROWS_PER_SOURCE:
                raise ValueError(f"{self.function.__name__} gave over {MAX_ROWS_PER_SOURCE:,} rows, which is the limit")
            if type(row) is not table.row:
                raise TypeError(f"{self.function.__name__} gave a {type(row).__name__}, not a {table.row.__name__}")
            if (key := table.key_of(row))[: len(own)] != own:
                raise ValueError(f"a row of {self.name} must have its source's {', '.join(self.source.key)}")
            if (first := rows.setdefault(key, row)) is not row and first != row:
                raise ValueError(f"{self.function.__name__} gave two different rows with one key")
        return rows


def matched(table: Table) -> tuple[str, ...]:
    """The source's columns by which a row of this table is looked up."""
    return tuple(name for name in table.key if name != ONLY_ROW)


def _key_getter(table: Table) -> Callable[[Row], Key]:
    if ONLY_ROW not in table.key:
        return getter(table.key)
    return lambda row: tuple(name == ONLY_ROW or getattr(row, name) for name in table.key)


def _key_type(column: Column) -> str:
    """The type that a lookup must match. An enum counts as its own type, as a member does not equal its value."""
    return column.declared.__name__ if isinstance(column.declared, EnumType) else column.sql_type


def _table_in(hint: Any) -> Table | None:
    """The table of an annotation that is a row class, with or without `| None`."""
    kinds = [kind for kind in alternatives(hint) if kind is not NoneType]
    return table_of(kinds[0]) if len(kinds) == 1 and is_row_class(kinds[0]) else None


class _Options(TypedDict, total=False):
    version: int
    time_limit: float
    views: Mapping[str, str]
    view_keys: Mapping[str, Sequence[str]]
    shared: bool | Collection[str]


@overload
def derived(function: Callable[..., Any], /) -> Derived: ...
@overload
def derived(**options: Unpack[_Options]) -> Callable[[Callable[..., Any]], Derived]: ...
def derived(function: Any = None, /, **options: Any) -> Any:
    """Decorate a pure function to declare a derived table: `def f(source: ARow, found: Another) -> Iterator[NewRow]`.

    - The first parameter is the source: a row of a projector or of a derived table, or `a_rollup.Row`.
    - Each further row is a lookup, found by the source's columns that have the names of its key. If the row is missing,
      a parameter with `| None` gets `None`. Without `| None`, the source row has no derived rows.
    - An optional last parameter takes the `Calendar`. Adopting another calendar then recomputes the table.
    - The result is annotated `Iterator[NewRow]`, `list[NewRow]`, `NewRow` or `NewRow | None`, and has up to 10,000
      rows. The row class declares the table. Its key must start with the source's key, and it cannot have `unique`.

    Args:
        function: The decorated function. Write `@derived`, or `@derived(version=2)` to give options.
        version: Raise it when the function changes. `projections migrate` then recomputes every row.
        time_limit: Seconds for one call, up to 60. The table's other rows wait meanwhile.
        views: As for a `Projector`.
        view_keys: As for a `Projector`.
        shared: As for a `Projector`.
    """
    return Derived(function, **options) if function is not None else lambda given: Derived(given, **options)
