"""Declaring who else may read rows: the tokens of a group, such as a class or a school, or every token."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import UUID

from models.errors import BadDeclaration, Invalid
from models.events.devices import is_open
from models.events.envelope import Event
from models.events.keys import prefix_of
from models.events.values import read_id
from models.projection.derived import Derived
from models.projection.lineage import Maker
from models.projection.projector import Projector, check_name
from models.projection.rollup import Rollup
from models.projection.row import Row, Table, source_of

Source = type[Row] | Rollup | Derived

# The types that a group's column can have, each with the function that parses a group's id in a token's claim.
_READERS: dict[str, Callable[[str], object]] = {"text": str, "bigint": int, "uuid": UUID}


class Shared:
    """Lets a user's token read every row of tables that are declared elsewhere, such as the built-in `ItemMapping`.

    Args:
        tables: Row classes, rollups, derived tables, or the names of tables and views.
        personal: The `Personal` columns that may be shown. This is the only way to share a table that has any.
    """

    def __init__(self, *tables: Source | str, personal: Collection[str] = ()) -> None:
        self.tables, self.personal = _names("Shared", tables), frozenset(_listed("Shared", "personal", personal))


class Group:
    """Declares a kind of group, such as a class. A token for `class:c1` reads the rows of that group's members.

    Args:
        name: The part of a token's claim before the colon.
        of: The row class, derived table or rollup that lists the members in a column `user_id`. For a user in several
            groups, it has a row for each.
        by: The column of `of` that holds the group's id: text, a whole number or a UUID.
        tables: The only tables, rollups and views that the group may read. The default is all.
        personal: The `Personal` columns that the group may read.
        trusts: Event classes that may decide membership although they have `from_devices = True`. Any other such class
            is refused at load, because users could choose their own group with it.
    """

    def __init__(
        self,
        name: str,
        of: Source,
        *,
        by: str,
        tables: Collection[Source | str] | None = None,
        personal: Collection[str] = (),
        trusts: Collection[type[Event]] = (),
    ) -> None:
        check_name(name)
        self.name, self.by, self.table = name, by, source_of(own := f"group {name}", of)
        self.tables = None if tables is None else _names(own, _listed(own, "tables", tables))
        self.personal = frozenset(_listed(own, "personal", personal))
        self.trusts = frozenset(_listed(own, "trusts", trusts))
        types, row = {one.name: one.sql_type for one in self.table.columns}, self.table.row.__name__
        if types.get("user_id") != "text":
            raise BadDeclaration(f"{own}: {row} needs a column `user_id: str`, which names the member")
        if not isinstance(by, str) or by == "user_id" or types.get(by) not in _READERS or by in self.table.personal:
            raise BadDeclaration(
                f"{own}: by must name the column of {row} that holds the group's id: one str, int or UUID that is not "
                "Personal. For a user in several groups, keep a row for each"
            )
        self.sql_type = types[by]

    def lists(self, name: str) -> bool:
        return self.tables is None or name in self.tables

    def columns_in(self, name: str, columns: Collection[str], owner: str | None) -> tuple[str, ...]:
        """The columns that decide whether a row of `name` belongs to the group. Empty if the group cannot read it.

        `owner` is the column that holds a table's ordering key. It is None for views and rollups.
        """
        if not self.lists(name):
            return ()
        if owner == "user_id":
            return (owner,)
        if self.by in columns and (owner in (None, self.by) or self.tables is not None):
            return (self.by, "user_id") if "user_id" in columns else (self.by,)
        return ("user_id",) if owner is None and "user_id" in columns else ()

    def check(self, upstream: Iterable[Maker], personal: Collection[str]) -> None:
        """Refuse a membership that a device could change, or that cannot be known to be current.

        `upstream` is everything that the table of members is built from. `personal` names all personal columns.
        """
        own, makers = f"group {self.name}", list(upstream)
        if unknown := self.personal.difference(personal):
            raise BadDeclaration(f"{own}: personal names {min(map(str, unknown))}, but no such column is Personal")
        tables = {self.table, *(table for one in makers for table in one.inputs)}
        if spanning := sorted(one.name for one in tables if not one.is_owned):
            raise BadDeclaration(
                f"{own}: its members depend on {spanning[0]}, whose rows span ordering keys, so nothing could tell "
                "that one user's membership is up to date; make them from tables whose rows each have one owner"
            )
        deciding = (kind for one in makers if isinstance(one, Projector) for kind in deciding_types(one, tables))
        if risky := sorted({one.__name__ for one in deciding if is_open(one) and one not in self.trusts}):
            raise BadDeclaration(
                f"{own}: {risky[0]} has `from_devices = True` and can change {self.table.name}, so users could choose "
                f"their own {self.name}. Let your backend send it, or allow that with trusts=[{', '.join(risky)}]"
            )

    def check_listed(self, tables: Iterable[Table]) -> None:
        for table in tables:
            names, owner = [one.name for one in table.columns], table.owner if table.is_owned else None
            if table.name in (self.tables or ()) and not self.columns_in(table.name, names, owner):
                raise BadDeclaration(
                    f"group {self.name}: the rows of {table.name} are not users' and have no {self.by}, so none is "
                    "the group's; take it out of tables, or declare it as shared"
                )


class Claim(NamedTuple):
    """One group, such as `class:c1`."""

    group: Group
    value: str

    @property
    def key(self) -> str:
        """The ordering key of the rows that the group itself owns, as in a table of classes."""
        return prefix_of(self.group.by) + self.value

    def __str__(self) -> str:
        return f"{self.group.name}:{self.value}"


def read_claim(groups: Mapping[str, Group], given: Any) -> Claim:
    if not isinstance(given, str) or ":" not in given:
        raise Invalid(f"{given!a:.60} is no group; write its name and its id, such as class:c1")
    name, _, value = given.partition(":")
    if (group := groups.get(name)) is None:
        raise Invalid(f"no group called {name!a:.60} is declared; there are {', '.join(groups) or 'none'}")
    try:
        value = read_id(value)
    except Invalid as invalid:
        raise Invalid(f"the id of the {name} {invalid}") from None
    with suppress(ValueError):
        if not isinstance(read := _READERS[group.sql_type](value), int) or (str(read) == value and abs(read) < 2**63):
            return Claim(group, str(read))
    raise Invalid(f"the id of the {name} must be a {'UUID' if group.sql_type == 'uuid' else 'whole number'}")


def deciding_types(projector: Projector, tables: Collection[Table]) -> list[type[Event]]:
    """The event types that can change these tables, given that a fold can copy between any rows that it takes."""
    folds = [(kind, set(fold.tables)) for kind, own in projector.folds.items() for fold in own]
    reached = set(tables)
    while more := {table for _, taken in folds if taken & reached for table in taken} - reached:
        reached |= more
    return list(dict.fromkeys(kind for kind, taken in folds if taken & reached))


def _names(where: str, tables: Iterable[Any]) -> frozenset[str]:
    try:
        return frozenset(one if isinstance(one, str) else source_of(where, one).name for one in tables)
    except BadDeclaration:
        raise BadDeclaration(f"{where}: give each table as its row class, its rollup, or its name") from None


def _listed(where: str, option: str, given: Collection[Any]) -> Collection[Any]:
    if not isinstance(given, list | tuple | set | frozenset):
        raise BadDeclaration(f"{where}: {option} must be a list")
    return given


def why_not_shared(name: str, personal: Iterable[str]) -> str:
    advice = f'leave them out, or declare Shared("{name}", personal={sorted(personal)})'
    return f"{name} is shared, but would show every user personal columns; {advice}"
