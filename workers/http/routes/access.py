"""What the caller's token allows, and the record of what operators did."""

from dataclasses import dataclass
from math import inf
from typing import Annotated

from fastapi import APIRouter, Query

from tasks.audit import actions
from workers.http.access import Caller, needs
from workers.http.context import Context
from workers.http.inputs import Limit, Name, Offset
from workers.http.pages import Listing, listing
from workers.http.responses import Json

router = APIRouter(tags=["Access"])


@dataclass
class Grant:
    who: str
    scopes: list[str]
    user_id: str | None
    groups: list[str] | None
    exp: float | None


@router.get("/token", response_model=Grant, dependencies=needs(limited="groups"))
async def show_token(caller: Caller) -> Json:
    """What the token allows. Any valid token may ask."""
    groups = None if caller.groups is None else list(map(str, caller.groups))
    expires = caller.expires if caller.expires < inf else None
    return Json(Grant(caller.who, sorted(caller.scopes), caller.user_id, groups, expires))


@router.get("/actions", response_model=Listing[actions.Action], dependencies=needs("operate"))
async def list_actions(
    context: Context,
    user_id: Name | None = None,
    action: Name | None = None,
    outcome: actions.State | None = None,
    text: Annotated[Name | None, Query(description="Text to find in who acted, or in the details.")] = None,
    limit: Limit = 100,
    offset: Offset = 0,
) -> Json:
    """Operators' changes and every export, by route, command or task, the latest first."""
    asked = context.service, actions.Search(user_id, action, outcome, text)
    found = await context.read(actions.latest, *asked, limit, offset)
    return Json(listing(found, offset, await context.read(actions.count, *asked)))
