"""Who is in a group, according to the group's membership table.

That table lags behind the journal, so a user who has left can still be in it. A token therefore reads only the members
whose membership rows are up to date.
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
    """The token may not read this. The message names no user."""


@dataclass
class Roll:
    """The members of some groups in one snapshot, as ordering keys after merges."""

    merged: Aliases  # The merges of the keys that were asked about.
    members: dict[Claim, set[str]] = field(default_factory=lambda: defaultdict(set))
    # Members whose membership rows are stale, and who may therefore have left.
    withheld: dict[Claim, set[str]] = field(default_factory=lambda: defaultdict(set))
    is_settling: bool = False  # Whether some stale rows are likely to be up to date in a moment.
    owners: set[str] = field(default_factory=set)  # The ordering keys of the membership rows.


@dataclass(frozen=True)
class People:
    """A token's own user, if it has one, and the members of some of its groups."""

    own: str | None
    claims: tuple[Claim, ...] = ()

    def roll(self, service: Service, tx: Statements, named: Collection[str] = ()) -> Roll:
        """Read the members, or only those among `named`. If there are claims, `tx` must be one snapshot."""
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
        """The keys whose failure holds up this token's wait. A classmate's failure does not hold up a learner."""
        own = People(self.own).keys(roll)
        claims = [one for one in self.claims if one.group.tables is None or own.isdisjoint(roll.members[one])]
        return own.union(*(roll.members[one] | {one.key} for one in claims))

    def withheld(self, roll: Roll) -> set[str]:
        return set[str]().union(*(roll.withheld[one] for one in self.claims)) - self.keys(roll)

    def check(self, roll: Roll, named: Collection[str]) -> None:
        """Raise `Forbidden` unless the token may read all of the `named` keys."""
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

    The answer lags as the membership table does. `People.roll` tells which members may be out of date.
    """
    group, value = claim_of(service, claim)
    return sorted({member for _, _, member in _rows(tx, group, [value], None)})


def _rows(
    tx: Statements, group: Group, values: Collection[str], people: Collection[str] | None
) -> list[tuple[str, str, str]]:
    """For each membership: the group's id, the row's ordering key, and the member's ordering key after merges."""
    table, by = group.table, f'"{group.by}"'
    sql = f"""
        SELECT {by}::text, "{table.owner}", user_id FROM "{table.name}"
        WHERE {by} = ANY(%s::{group.sql_type}[]) AND user_id {"<> %s" if people is None else "= ANY(%s::text[])"}
    """
    found = tx.rows(sql, [arrays.array(values), "" if people is None else arrays.array(map(user_of, people))])
    merged = aliases.of_keys(tx, {user_key(user) for _, _, user in found})
    return [(value, table.prefix + owner, merged.resolved(user_key(user))) for value, owner, user in found]
