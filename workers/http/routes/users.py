"""Exporting, merging and erasing a user. These routes also work without the learning models."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Request
from pydantic import BaseModel, Field

from models.events.keys import user_of
from tasks.db.arguments import key_of_user
from tasks.journal import aliases
from tasks.operations import erasure, merging, person_export, readmission
from tasks.queries import read_your_writes, standing
from tasks.queries.groups import People
from tasks.queries.read_your_writes import Write
from tasks.queries.stored_events import SentEvent
from tasks.reactions import status
from workers.http.access import Caller, Viewing, is_own, needs, own_key, people_of, require_any
from workers.http.context import Context, ServerContext
from workers.http.inputs import DryRun, IdInQuery, MinPosition, Name, Reason, Strict, Timeout, id_from_path_or_query
from workers.http.outcomes import reported, with_outcome
from workers.http.pages import Items
from workers.http.responses import Json
from workers.http.tokens import Access
from workers.http.visibility import Viewer, seen
from workers.http.waiting import WAIT_SECONDS, checked_roll, wait_for_write
from workers.outcomes import people as outcomes

router = APIRouter(prefix="/users/{id:text}", tags=["Users"])


async def _named(
    path_id: Annotated[Name, Path(alias="id", description="The user's id, percent-encoded.")],
    user_id: IdInQuery = None,
) -> str:
    return key_of_user(id_from_path_or_query(path_id, "user_id", user_id))


Named = Annotated[str, Depends(_named)]


def readable(people: Callable[[ServerContext, Access], Awaitable[People]] | None = None) -> Any:
    """A dependency that gives the named user's key after merges, and waits for `min_position`.

    A limited token may name only its own user, or a group member that `people` returns.
    """

    async def key_of(
        request: Request,
        context: Context,
        caller: Caller,
        key: Named,
        min_position: MinPosition = None,
        timeout: Timeout = WAIT_SECONDS,
    ) -> str:
        if people and caller.groups is not None and not await is_own(context, caller, key):
            roll = await checked_roll(context, request, await people(context, caller), [key], min_position, timeout)
            return roll.merged.resolved(key)
        await own_key(context, caller, key)
        if min_position is not None:
            return str((await wait_for_write(context, request, Write(min_position, key), timeout)).ordering_key)
        return await context.read(aliases.resolved, context.service.database, key)

    return Depends(key_of)


async def _all_members(_: ServerContext, access: Access) -> People:
    return people_of(access)


Readable = Annotated[str, readable()]


class Freshness(BaseModel):
    user_id: str  # After a merge, the user that this user was merged into.
    holdups: list[str]  # Why the rows lack some of the user's events. Empty if they are up to date.


class Export(BaseModel):
    user_ids: list[str]
    events: list[SentEvent]
    rows: dict[str, list[dict[str, Any]]]
    messages: list[status.MessageRecord] = Field(description="Without `operate`, only sent messages.")
    dead_letters: list[dict[str, Any]] | None = Field(description="Null without `operate`.")
    rejected: list[dict[str, Any]] | None = Field(description="Null without `operate`.")
    inbox: list[dict[str, Any]] | None = Field(description="Entries waiting in the inbox. Null without `operate`.")


class Unmerging(Strict):
    reason: Reason = None
    dry_run: DryRun = False


class Merging(Unmerging):
    into_user_id: Name = Field(description="The user for whom the events will count.")


@router.get("/standing", response_model=standing.Standing, dependencies=needs(limited="user"))
async def user_standing(context: Context, caller: Caller, key: Named) -> Json:
    """Show what the service knows of a user id. The token needs `read`, `operate` or `erase`.

    `state` is `known`, `merged`, `erasing`, `erased`, `unknown`, or `waiting` if only rejected messages, conflicts or
    the inbox name the id. `near` lists known ids that differ only in spaces, letter case or quotes.
    """
    require_any(caller, "read", "operate", "erase")
    await own_key(context, caller, key)
    found = await context.read(standing.of_user, context.service, str(user_of(key)))
    return Json(replace(found, near=[]) if caller.is_limited else found)


@router.get("/freshness", response_model=Freshness, dependencies=needs("read", limited="groups"))
async def freshness(context: Context, caller: Caller, key: Annotated[str, readable(_all_members)]) -> Json:
    """Show why the user's rows lack some of their events. `holdups` is empty if the rows are up to date."""
    reasons = await context.read(read_your_writes.why_stale, context.service, key)
    return Json({"user_id": user_of(key), "holdups": [seen(Viewer.of(caller), "cause", one) for one in reasons]})


@router.get("/export", response_model=Export, dependencies=needs("read", limited="user"))
async def export_user(context: Context, viewer: Viewing, key: Readable) -> Json:
    """Export the data held on one person. The export is complete only if the token also has `operate`.

    Without `operate`, `dead_letters`, `rejected` and `inbox` are `null`, and `messages` has only sent messages.
    """
    return Json(seen(viewer, "export", await context.fold(person_export.of_person, context.service, key)))


@router.get("/messages", response_model=Items[status.MessageRecord], dependencies=needs("operate"))
async def user_messages(context: Context, key: Named) -> Json:
    """List the reactions' sent, planned and failing messages for the user."""
    return Json({"items": await context.read(status.of_person, context.service, key)})


@router.post("/merge", response_model=with_outcome(merging.Merge), dependencies=needs("operate"))
async def merge_user(context: Context, key: Named, asked: Merging) -> Json:
    """Make every past and future event of this user count for another user."""
    users = str(user_of(key)), asked.into_user_id
    if asked.dry_run:
        result = await context.read(merging.merge_forecast, context.service, *users)
    else:
        result = await context.command(merging.merge, context.service, *users, asked.reason)
    return reported(result, outcomes.of_merge(users[0], result))


@router.post("/unmerge", response_model=with_outcome(merging.Unmerge), dependencies=needs("operate"))
async def unmerge_user(context: Context, key: Named, asked: Unmerging) -> Json:
    """Void this user's merges, so that their events count as their own again."""
    user_id = str(user_of(key))
    if asked.dry_run:
        result = await context.read(merging.unmerge_forecast, context.service, user_id)
    else:
        result = await context.command(merging.unmerge, context.service, user_id, asked.reason)
    return reported(result, outcomes.of_unmerge(user_id, result))


@router.get("/erasure", response_model=erasure.Erasable, dependencies=needs("erase", limited="user"))
async def erasure_forecast(context: Context, caller: Caller, key: Named) -> Json:
    """Show which user ids and how many events an erasure would remove now."""
    await own_key(context, caller, key)
    return Json(await context.read(erasure.forecast, context.service, key))


Erasure = with_outcome(erasure.Erasure)
_PENDING: dict[int | str, dict[str, Any]] = {
    202: {"model": Erasure, "description": "The erasure is incomplete, and `pending` says why. Repeat the request."}
}


@router.post("/erase", response_model=Erasure, responses=_PENDING, dependencies=needs("erase", limited="user"))
async def erase_user(context: Context, caller: Caller, key: Named) -> Json:
    """Erase the user permanently, and drop their later events. A user's token may erase only that user.

    The answer is 202 with `pending` until the erasure is complete.
    """
    await own_key(context, caller, key)
    result = seen(Viewer.of(caller), "erasure", await context.command(erasure.erase, context.service, key))
    return reported(result, outcomes.of_erasure(result), 202 if "pending" in result else 200)


@router.post("/readmit", response_model=with_outcome(readmission.Readmission), dependencies=needs("operate"))
async def readmit_user(context: Context, key: Named) -> Json:
    """Accept an erased user's events that occur from now on. Earlier events are still dropped."""
    result = await context.command(readmission.readmit, context.service, key)
    return reported(result, outcomes.of_readmission(result))
