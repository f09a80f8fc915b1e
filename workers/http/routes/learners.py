"""Reading a learner, and reading your own writes."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request
from starlette.convertors import PathConvertor, register_url_convertor

from tasks import reflecting
from tasks.errors import Problem
from tasks.learners import Learner
from tasks.names import key_of_user
from tasks.reflecting import Write
from workers.http.answers import Json
from workers.http.desk import AtDesk, Desk
from workers.http.inputs import Limit, Name, Offset, Serial, Timeout

WAIT_SECONDS = 5
_BY_QUERY = "Stands for the id in the path, where `.` and `..` cannot be written. Give `-` there."


class _AnyText(PathConvertor):
    regex = "(?s:.+)"


register_url_convertor("text", _AnyText())
router = APIRouter(tags=["Learners"])


async def _reflected(desk: Desk, request: Request, write: Write, timeout: float) -> int:
    """Between looks, a client holds no thread and no connection."""
    started = monotonic()
    while True:
        late = (waited := monotonic() - started) >= timeout
        position, holdups = await desk.poll(reflecting.look, desk.service, write, explain=late)
        if position is not None and not holdups:
            return position
        if late or any(one.stuck for one in holdups) or await request.is_disconnected():
            raise Problem(f"the wait ran out after {timeout:g} s: " * late + "; ".join(one.reason for one in holdups))
        await asyncio.sleep(min(0.01 + waited / 5, 0.5, timeout - waited))


async def _learner(
    request: Request,
    desk: AtDesk,
    path_id: Annotated[Name, Path(alias="id", description="The user's id, percent-encoded.")],
    user_id: Annotated[Name | None, Query(description=_BY_QUERY)] = None,
    min_position: Annotated[
        Serial | None, Query(description="First wait until the user reflects this position.")
    ] = None,
    timeout: Timeout = WAIT_SECONDS,
) -> Learner:
    if user_id is not None and path_id != "-":
        raise HTTPException(422, "user_id needs `-` in the place of the path's id")
    learner = Learner(desk.service, user_id or path_id)
    if min_position is not None:
        await _reflected(desk, request, Write(min_position, key_of_user(learner.user_id)), timeout)
    return learner


Found = Annotated[Learner, Depends(_learner)]


@router.get("/users/{id:text}/progress")
async def progress(desk: AtDesk, learner: Found) -> Json:
    """The user's row of `user_progress_view`. 404 if there is none; 409 if `min_position` is not reached."""
    return Json(await desk.read(learner.progress))


@router.get("/users/{id:text}/due")
async def due(desk: AtDesk, learner: Found, limit: Limit = 100, offset: Offset = 0) -> Json:
    """A page of the reviews that are due today or overdue, the oldest first."""
    return Json(await desk.read(_page, learner.due, limit, offset))


@router.get("/users/{id:text}/stats")
async def stats(desk: AtDesk, learner: Found, limit: Limit = 100, offset: Offset = 0) -> Json:
    """A page of the user's rows of `learning_stats_daily`, the newest first."""
    return Json(await desk.read(_page, learner.days, limit, offset))


def _page(read: Callable[[int, int], list[Any]], limit: int, offset: int) -> dict[str, Any]:
    items = read(limit + 1, offset)
    return {"items": items[:limit], "next_offset": offset + limit if len(items) > limit else None}


@router.get("/wait")
async def wait(
    request: Request,
    desk: AtDesk,
    position: Annotated[Serial | None, Query(description="Wait for every event up to here.")] = None,
    user_id: Annotated[Name | None, Query(description="With `position`: only for this user's events.")] = None,
    event_id: Annotated[Name | None, Query(description="Wait for this event, which need not have arrived.")] = None,
    timeout: Timeout = WAIT_SECONDS,
) -> Json:
    """Answer once the tables reflect a position or an event. 409, with the cause, if they do not in time."""
    if (position is None) == (event_id is None) or (user_id and event_id):
        raise HTTPException(422, "give either position, with user_id if you like, or event_id")
    write = Write(position or 0, user_id and key_of_user(user_id), event_id)
    return Json({"position": await _reflected(desk, request, write, timeout)})
