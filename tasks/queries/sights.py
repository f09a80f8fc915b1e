"""Which rows and columns of a table, view or rollup a token may read. Pages, sync and live rows all use this."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from models.events.keys import user_of
from models.projection.group import Claim, Group
from tasks.db import arrays
from tasks.queries import relations
from tasks.queries.groups import People, Roll
from tasks.queries.relations import Relation, quoted
from tasks.runtime.service import Service


class Sql(NamedTuple):
    """A piece of SQL with the values of its parameters."""

    text: str
    values: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Sight:
    """What a token sees of a relation: all rows if `is_whole`, or else the rows of the user `own` and of `claims`."""

    relation: Relation
    is_whole: bool = False
    own: str | None = None
    claims: tuple[Claim, ...] = ()
    personal: frozenset[str] = frozenset()  # The columns that read as NULL, except for a group that allows them.

    @classmethod
    def limited(
        cls, service: Service, relation: Relation, own: str | None, claims: Collection[Claim]
    ) -> "Sight | None":
        """The sight of a token for one user or some groups. None if the token may read nothing of the relation."""
        if relation.shared and (own or any(one.group.lists(relation.name) for one in claims)):
            is_declared = relations.personal_columns(service, relation) <= service.registry.shared[relation.name]
            return cls(relation, is_whole=True) if is_declared else None
        claims = [one for one in claims if relation.columns_for(one.group)]
        personal = relations.personal_columns(service, relation) if claims else frozenset[str]()
        # Hiding sets a column to NULL. A key cannot be NULL, and PostgreSQL does not say which of a view's columns come
        # from personal columns. So in those cases only a group that allows the personal columns may read at all.
        needed = personal if relation.kind == "view" else personal.intersection(relation.key)
        reading = tuple(one for one in claims if needed <= one.group.personal)
        hidden = frozenset(name for name in personal if any(name not in one.group.personal for one in reading))
        columns = [replace(one, nullable=True) if one.name in hidden else one for one in relation.columns]
        own = own if relation.owner == "user_id" else None
        return cls(replace(relation, columns=columns), False, own, reading, hidden) if own or reading else None

    @property
    def people(self) -> People:
        """The people whose rows the token reads. A group's members do not matter to rows that name no user."""
        return People(self.own, tuple(one for one in self.claims if "user_id" in self.relation.columns_for(one.group)))

    def source(self, roll: Roll, *, is_named: bool = False) -> Sql:
        """The SQL to select from in place of the relation. `is_named` says that the caller will filter by user."""
        name = quoted(self.relation.name)
        if self.is_whole:
            return Sql(name)
        own = [roll.merged.resolved(self.own)] if self.own else []
        by_column = [one for one in self.claims if one.group.by in self.relation.columns_for(one.group)]
        # Leave out the user's own rows in other groups: to find them, a ranking view would compute every group.
        users = set(() if by_column and self.relation.kind == "view" and not is_named else own)
        users = users.union(*(roll.members[one] for one in self.claims if one not in by_column))
        of_groups = [self._rows_of(one, roll.members[one].union(own)) for one in by_column]
        where = _joined(" OR ", [*of_groups, _of_users(users)] if users else of_groups)
        # PostgreSQL pushes only a plain condition on the group's column down into a ranking view, so add one.
        if not users and len({one.group for one in by_column}) == 1:
            where = _joined(" AND ", [self._in_groups(by_column[0].group, [one.value for one in by_column]), where])
        columns = list(self._columns(roll, own))
        selected = ", ".join(one.text for one in columns)
        values = (*(value for one in columns for value in one.values), *where.values)
        return Sql(f"(SELECT {selected} FROM {name} WHERE {where.text})", values)

    def _columns(self, roll: Roll, own: list[str]) -> Iterator[Sql]:
        for column in self.relation.columns:
            name = quoted(column.name)
            if column.name not in self.personal:
                yield Sql(name)
                continue
            shown = [self._rows_of(one, roll.members[one]) for one in self.claims if column.name in one.group.personal]
            when = _joined(" OR ", [*shown, _of_users(own)] if own else shown)
            yield Sql(f"CASE WHEN {when.text} THEN {name} END AS {name}", when.values)

    def _rows_of(self, claim: Claim, members: Collection[str]) -> Sql:
        """A row that names both a group and a user is the group's only while that user is a member."""
        names = self.relation.columns_for(claim.group)
        if claim.group.by not in names:
            return _of_users(members)
        of_members = [_joined(" OR ", [Sql("user_id IS NULL"), _of_users(members)])] if "user_id" in names else []
        return _joined(" AND ", [self._in_groups(claim.group, [claim.value]), *of_members])

    def _in_groups(self, group: Group, values: list[str]) -> Sql:
        """The condition that a row is in one of these groups. A view's column of another type is compared as text."""
        kind = next(one.sql_type for one in self.relation.columns if one.name == group.by)
        fits = kind == group.sql_type or (group.sql_type == "bigint" and kind in ("integer", "smallint", "numeric"))
        column = quoted(group.by)
        return _among(column, group.sql_type, values) if fits else _among(f"{column}::text", "text", values)


def _of_users(keys: Collection[str]) -> Sql:
    return _among("user_id::text", "text", [str(user_of(key)) for key in sorted(keys)])


def _among(column: str, sql_type: str, values: list[str]) -> Sql:
    """A single value is compared with `=`, which lets PostgreSQL take the rows' order from the rest of an index."""
    if len(values) == 1:
        return Sql(f"{column} = %s::{sql_type}", (values[0],))
    return Sql(f"{column} = ANY(%s::{sql_type}[])", (arrays.array(values),))


def _joined(operator: str, conditions: list[Sql]) -> Sql:
    """Join conditions with an operator. An empty list gives `false`."""
    text = operator.join(one.text for one in conditions) or "false"
    return Sql(f"({text})", tuple(value for one in conditions for value in one.values))
