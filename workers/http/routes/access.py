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
    """Show what the request's token allows."""
    groups = None if caller.groups is None else list(map(str, caller.groups))
    expires = caller.expires if caller.expires < inf else None
    return Json(Grant(caller.who, sorted(caller.scopes), caller.user_id, groups, expires))


@router.get("/actions", response_model=Listing[actions.Action], dependencies=needs("operate"))
async def list_actions(
    context: Context,
    user_id: Annotated[Name | None, Query(description="Only actions about this user.")] = None,
    action: Annotated[Name | None, Query(description="The action's name, such as `void` or `export`.")] = None,
    outcome: Annotated[
        actions.State | None, Query(description="`started` means running or interrupted; `pending` means incomplete.")
    ] = None,
    text: Annotated[Name | None, Query(description="Text to find in who acted, or in the details.")] = None,
    limit: Limit = 100,
    offset: Offset = 0,
) -> Json:
    """List operators' changes and all exports, the latest first.

    `who` is `API_TOKEN`, `user` and a token's `sub`, or `token` and its `name` or the start of its SHA-256. For a
    command it is the system's user and host, and for a Celery task the sender's process and host.

    A user's exports with their own token share one entry. An export or erasure of many users is one entry, with a count
    and no ids. `cause` never quotes an error or a value, because redaction does not reach this record.
    """
    asked = context.service, actions.Search(user_id, action, outcome, text)
    found = await context.read(actions.latest, *asked, limit, offset)
    return Json(listing(found, offset, await context.read(actions.count, *asked)))
