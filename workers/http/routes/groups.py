"""The kinds of group, the groups, and their members. A limited token gets only the groups that it holds."""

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
from workers.http.inputs import Limit, Name, Offset
from workers.http.pages import WITHHELD, Items, Listing, listing
from workers.http.responses import Json
from workers.http.tokens import Access
from workers.http.waiting import settled_roll

Search = Annotated[str, Query(max_length=400, pattern="^[^\x00]*$", description="A part of the id, in either case.")]

router = APIRouter(prefix="/groups", tags=["Groups"], dependencies=needs("read", limited="groups"))


@dataclass
class GroupKind:
    name: str
    table: str  # That of its members.
    by: str
    reads_members: bool  # Whether this token may list them.
    reads_progress: bool


class Members(Listing[Member]):
    withheld: int = WITHHELD


def held_claim(service: Service, access: Access, text: str) -> Claim:
    claim = claim_of(service, text)
    if access.is_limited and claim not in (access.groups or ()):
        raise HTTPException(403, "the token is not for this group")
    return claim


def for_group(access: Access, claim: Claim) -> Access:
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
    """The declared kinds of group, such as `class`, and what the token reads of their members."""
    return Json({"items": await context.read(_kinds, context.service, caller)})


@router.get("", response_model=GroupPage)
async def list_groups(
    context: Context,
    caller: Caller,
    kind: Name,
    search: Search = "",
    limit: Limit = 100,
    cursor: Annotated[str | None, Query(description="The last page's `next_cursor`.")] = None,
) -> Json:
    """The groups of one kind, with the number of their members."""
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
    group: Annotated[str, Query(description="Such as `class:c1`.")],
    search: Search = "",
    limit: Limit = 100,
    offset: Offset = 0,
) -> Json:
    """A group's members in the order of their ids, with their progress if the token reads that."""
    service = context.service
    claim = held_claim(service, caller, group)
    if caller.is_limited and not group_pages.names_members(claim.group):
        raise HTTPException(403, f"the group's tables have neither {claim.group.table.name} nor {PROGRESS}")
    roll = await settled_roll(context, people := People(None, (claim,)), ())
    withheld = people.withheld(roll)
    keys = group_pages.matching(people.keys(roll) | (set() if caller.is_limited else withheld), search)
    progress = await context.read(_progress, service, caller, claim)
    items = await context.tables(group_pages.members, service, progress, claim, roll, keys[offset : offset + limit])
    return Json(listing(items, offset, len(keys)) | {"withheld": len(withheld)})
