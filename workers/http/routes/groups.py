"""Listing kinds of group, groups and members. A limited token gets only the groups that it holds."""

from dataclasses import dataclass, replace
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query

from models.projection.group import Claim, Group
from tasks.db.errors import NotFound
from tasks.queries import group_pages, relations
from tasks.queries.group_pages import PROGRESS, GroupPage, Member
from tasks.queries.groups import People, claim_of
from tasks.queries.sights import Sight
from tasks.runtime.service import Service
from workers.http.access import Caller, needs, sight_of
from workers.http.context import Context
from workers.http.inputs import Limit, Name, Offset, PageCursor
from workers.http.pages import WITHHELD, Items, Listing, listing
from workers.http.responses import Json
from workers.http.tokens import Access
from workers.http.waiting import settled_roll

Search = Annotated[
    str, Query(max_length=400, pattern="^[^\x00]*$", description="Text to find in the id, in any letter case.")
]

router = APIRouter(prefix="/groups", tags=["Groups"], dependencies=needs("read", limited="groups"))


@dataclass
class GroupKind:
    name: str
    table: str  # The table that defines the members.
    by: str
    reads_members: bool  # Whether this token may list the members.
    reads_progress: bool


class Members(Listing[Member]):
    withheld: int = WITHHELD


def held_claim(service: Service, access: Access, text: str) -> Claim:
    """Parse a group such as `class:c1`. Refuse a limited token that does not hold the group."""
    claim = claim_of(service, text)
    if access.is_limited and claim not in (access.groups or ()):
        raise HTTPException(403, "the token is not for this group")
    return claim


def for_group(access: Access, claim: Claim) -> Access:
    """The same token's access, narrowed to one group."""
    return replace(access, user_id=None, groups=(claim,))


def _progress(service: Service, access: Access, claim: Claim) -> Sight | None:
    """What the token reads of the members' progress."""
    if PROGRESS not in service.registry.views:
        return None
    reader = for_group(access, claim) if access.is_limited else access
    return sight_of(service, reader, relations.named(service, PROGRESS))


def _kinds(service: Service, access: Access) -> list[GroupKind]:
    def kind(group: Group) -> GroupKind:
        reads_members = not access.is_limited or group_pages.names_members(group)
        reads_progress = _progress(service, access, Claim(group, "")) is not None
        return GroupKind(group.name, group.table.name, group.by, reads_members, reads_progress)

    held = {one.group for one in access.groups or ()}
    return [kind(one) for one in service.registry.groups.values() if one in held or not access.is_limited]


@router.get("/kinds", response_model=Items[GroupKind])
async def list_group_kinds(context: Context, caller: Caller) -> Json:
    """List the declared kinds of group, and whether the token may read their members and their progress."""
    return Json({"items": await context.read(_kinds, context.service, caller)})


@router.get("", response_model=GroupPage)
async def list_groups(
    context: Context,
    caller: Caller,
    kind: Annotated[Name, Query(description="The kind of group, such as `class`.")],
    search: Search = "",
    limit: Limit = 100,
    cursor: PageCursor = None,
) -> Json:
    """List the groups of one kind, with their numbers of members. A token for a user or groups gets only its own."""
    service = context.service
    if caller.is_limited:
        claims = [one for one in caller.groups or () if one.group.name == kind]
        return Json(await context.tables(group_pages.of_token, service, claims, search, cursor, limit))
    if kind not in service.registry.groups:
        raise NotFound(f"no group called {kind!r} is declared; see GET /api/groups/kinds")
    return Json(await context.tables(group_pages.every, service, service.registry.groups[kind], search, cursor, limit))


@router.get("/members", response_model=Members)
async def list_members(
    context: Context,
    caller: Caller,
    group: Annotated[str, Query(description="The group, such as `class:c1`.")],
    search: Search = "",
    limit: Limit = 100,
    offset: Offset = 0,
) -> Json:
    """List a group's members by id, each with their progress if the token may read it.

    A group that is declared with `tables` lists its members only if those include its table of members or
    `user_progress_view`. A token that names no user or group also gets the withheld members, marked as such.
    """
    service = context.service
    claim = held_claim(service, caller, group)
    if caller.is_limited and not group_pages.names_members(claim.group):
        cause = f"the group's tables have neither {claim.group.table.name} nor {PROGRESS}"
        raise HTTPException(403, f"the token may not list the members, because {cause}")
    roll = await settled_roll(context, people := People(None, (claim,)), ())
    withheld = people.withheld(roll)
    keys = group_pages.matching(people.keys(roll) | (set() if caller.is_limited else withheld), search)
    progress = await context.read(_progress, service, caller, claim)
    items = await context.tables(group_pages.members, service, progress, claim, roll, keys[offset : offset + limit])
    return Json(listing(items, offset, len(keys)) | {"withheld": len(withheld)})
