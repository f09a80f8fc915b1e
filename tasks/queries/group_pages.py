"""Pages of groups and of their members, for the console. The module `groups` decides who is a member."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from models.events.keys import user_key, user_of
from models.projection.group import Claim, Group
from tasks.db.database import Statements
from tasks.db.errors import BadRequest
from tasks.queries import table_pages
from tasks.queries.groups import People, Roll, claim_of
from tasks.queries.sights import Sight
from tasks.runtime.service import Service

PROGRESS = "user_progress_view"

_SIZES = """
    SELECT "{by}"::text, count(DISTINCT user_id) FROM "{table}" "Row"
    WHERE "{by}" {start} AND "{by}"::text <> '' AND user_id <> '' AND strpos(lower("{by}"::text), lower(%(search)s)) > 0
    GROUP BY "Row"."{by}" ORDER BY "Row"."{by}" LIMIT %(limit)s
"""


@dataclass
class GroupSize:
    group: str  # Such as `class:c1`.
    id: str
    members: int | None  # None if the token may not list the members.


@dataclass
class GroupPage:
    items: list[GroupSize]
    next_cursor: str | None


@dataclass
class Member:
    user_id: str
    withheld: bool  # The user may have left the group, so only an unrestricted token gets this entry.
    progress: dict[str, Any] | None = None  # The user's row of `user_progress_view`.


def every(service: Service, group: Group, search: str, cursor: str | None, limit: int) -> GroupPage:
    """The groups of one kind that have a member, in the order of their ids."""
    start = cursor and claim_of(service, f"{group.name}:{_decoded(cursor)}").value
    with service.database.transaction(snapshot=True, by_key=False) as tx:
        tx.limit_statements(service.timing.table_read)
        sizes = _rows_counted(tx, group, search, start, limit + 1)
        claims = [Claim(group, value) for value in sizes]
        if group.table.owner != "user_id":  # These rows keep a merged user's old id, so count after merges.
            roll = People(None, tuple(claims[:limit])).roll(service, tx)
            sizes = {one.value: len(roll.members[one] | roll.withheld[one]) for one in claims}
    return _page([GroupSize(str(one), one.value, sizes[one.value]) for one in claims], limit)


def _rows_counted(tx: Statements, group: Group, search: str, start: str | None, limit: int) -> dict[str, int]:
    bound = f">= %(start)s::{group.sql_type}" if start else "IS NOT NULL"
    sql = _SIZES.format(by=group.by, table=group.table.name, start=bound)
    return dict(tx.rows(sql, {"search": search, "start": start, "limit": limit}))


def of_token(service: Service, claims: Collection[Claim], search: str, cursor: str | None, limit: int) -> GroupPage:
    """A token's own groups, each with the number of members whose rows the token may read."""
    start = _decoded(cursor or "")
    rest = (one for one in claims if search.lower() in one.value.lower() and one.value >= start)
    found = sorted(rest, key=str)[: limit + 1]
    counted = tuple(one for one in found[:limit] if names_members(one.group))
    with service.database.transaction(snapshot=True) as tx:
        roll = People(None, counted).roll(service, tx)
    sizes = {one: len(roll.members[one]) for one in counted}
    return _page([GroupSize(str(one), one.value, sizes.get(one)) for one in found], limit)


def _page(found: list[GroupSize], limit: int) -> GroupPage:
    return GroupPage(found[:limit], found[limit].id.encode().hex() if len(found) > limit else None)


def _decoded(cursor: str) -> str:
    try:
        return bytes.fromhex(cursor).decode()
    except ValueError:
        raise BadRequest("the cursor cannot be read; give the last page's next_cursor as it is") from None


def names_members(group: Group) -> bool:
    """Whether a group's token may list the members. A token that reads only a leaderboard or totals may not."""
    return group.lists(group.table.name) or group.lists(PROGRESS)


def matching(keys: Collection[str], search: str) -> list[str]:
    return sorted(key for key in keys if search.lower() in str(user_of(key)).lower())


def members(service: Service, progress: Sight | None, claim: Claim, roll: Roll, keys: list[str]) -> list[Member]:
    """The members with these keys. `progress` is what the token may read of `user_progress_view`, if anything."""
    found = {key: Member(str(user_of(key)), key not in roll.members[claim]) for key in keys}
    if progress and keys:
        source = progress.source(Roll(roll.merged, {claim: set(keys)}), is_named=True)
        users = {"user_id": [one.user_id for one in found.values()]}
        for row in table_pages.read(service, progress.relation, source, users, "", len(keys), None).items:
            found[user_key(row["user_id"])].progress = row
    return list(found.values())
