"""Who is in a group, by its table of members.

That table is behind the journal, so a user who has left can still be in it. A token therefore reads only the members
whose rows there are up to date.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from models.errors import Invalid
from models.events.keys import user_key, user_of
from models.events.merges import Aliases
from models.projection.group import Claim, Group, read_claim
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.db.errors import BadRequest, Problem
from tasks.journal import aliases, tombstones
from tasks.queries import stale_keys
from tasks.runtime.service import Service


class Forbidden(Problem):
    """The token may not read this. The text names no user."""


@dataclass
class Roll:
    """The members of some groups in one snapshot, as ordering keys after merges."""

    merged: Aliases  # Of the keys that were asked about.
    members: dict[Claim, set[str]] = field(default_factory=lambda: defaultdict(set))
    withheld: dict[Claim, set[str]] = field(default_factory=lambda: defaultdict(set))  # They may have left.
    is_settling: bool = False  # Whether some of those are likely to be decided in a moment.
    owners: set[str] = field(default_factory=set)  # The ordering keys of the rows that say so.


@dataclass(frozen=True)
class People:
    """A token's own user, if it has one, and the members of some of its groups."""

    own: str | None
    claims: tuple[Claim, ...] = ()

    def roll(self, service: Service, tx: Statements, named: Collection[str] = ()) -> Roll:
        """With `named` it covers only those users. If there are claims, it needs one snapshot."""
        found = Roll(aliases.of_keys(tx, [*named, self.own] if self.own else named))
        if not self.claims:
            return found
        people, erased = aliases.of_people(tx, named) if named else None, set(tombstones.unfinished(tx))
        for group in dict.fromkeys(one.group for one in self.claims):
            rows = _rows(tx, group, claims := {one.value: one for one in self.claims if one.group is group}, people)
            stale = stale_keys.among(service, tx, group.table, owners := {owner for _, owner, _ in rows})
            found.owners |= owners
            found.is_settling |= not all(stale.values())
            for value, owner, member in rows:
                if member not in erased:
                    (found.withheld if owner in stale else found.members)[claims[value]].add(member)
        return found

    def keys(self, roll: Roll) -> set[str]:
        own = {roll.merged.resolved(self.own)} if self.own else set()
        return own.union(*(roll.members[one] for one in self.claims))

    def awaited(self, roll: Roll) -> set[str]:
        """The keys that hold up a wait by failing. A learner's is not held up by a classmate."""
        own = People(self.own).keys(roll)
        claims = [one for one in self.claims if one.group.tables is None or own.isdisjoint(roll.members[one])]
        return own.union(*(roll.members[one] | {one.key} for one in claims))

    def withheld(self, roll: Roll) -> set[str]:
        return set[str]().union(*(roll.withheld[one] for one in self.claims)) - self.keys(roll)

    def check(self, roll: Roll, named: Collection[str]) -> None:
        if not (others := set(map(roll.merged.resolved, named)) - self.keys(roll)):
            return
        if others <= self.withheld(roll):
            raise Forbidden("the user may have left the group, and that change is not applied yet; try again later")
        if self.claims or not self.own:
            raise Forbidden("the user is in none of the token's groups that read this")
        raise Forbidden("the token is for another user")


def claim_of(service: Service, text: str) -> Claim:
    try:
        return read_claim(service.registry.groups, text)
    except Invalid as invalid:
        raise BadRequest(str(invalid)) from None


def members(service: Service, tx: Statements, claim: str) -> list[str]:
    """The ordering keys of the members of a group such as `school:s2`, after merges.

    It is as far behind as the table of members. `People.roll` tells whom that may concern.
    """
    group, value = claim_of(service, claim)
    return sorted({member for _, _, member in _rows(tx, group, [value], None)})


def _rows(
    tx: Statements, group: Group, values: Collection[str], people: Collection[str] | None
) -> list[tuple[str, str, str]]:
    """Each membership's group, the ordering key of its row, and that of its member."""
    table, by = group.table, f'"{group.by}"'
    sql = f"""
        SELECT {by}::text, "{table.owner}", user_id FROM "{table.name}"
        WHERE {by} = ANY(%s::{group.sql_type}[]) AND user_id {"<> %s" if people is None else "= ANY(%s::text[])"}
    """
    found = tx.rows(sql, [arrays.array(values), "" if people is None else arrays.array(map(user_of, people))])
    merged = aliases.of_keys(tx, {user_key(user) for _, _, user in found})
    return [(value, table.prefix + owner, merged.resolved(user_key(user))) for value, owner, user in found]
