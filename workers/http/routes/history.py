"""One user through time. None of it needs the learning models."""

from datetime import datetime
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel

from models.events.keys import user_of
from tasks.learning import learners
from tasks.queries import history
from tasks.queries.event_filter import Filter
from workers.http.access import Viewing, needs
from workers.http.context import Context
from workers.http.inputs import Limit, Name, Serial
from workers.http.pages import Stretch
from workers.http.responses import Json
from workers.http.routes.users import Readable
from workers.http.visibility import seen

router = APIRouter(prefix="/users/{id:text}", tags=["Users"])


class PastState(BaseModel):
    at: datetime
    progress: learners.Progress | None  # None if the user had none, or if the learning models are off.
    rows: dict[str, list[dict[str, Any]]]
    left_out: dict[str, str]
    unreadable: dict[str, str]


@router.get("/history", response_model=Stretch[history.Step], dependencies=needs("read", limited="user"))
async def user_history(
    context: Context,
    viewer: Viewing,
    key: Readable,
    item_id: Name | None = None,
    table: Name | None = None,
    since: Name | None = None,
    until: Name | None = None,
    from_position: Serial = 0,
    limit: Limit = 100,
) -> Json:
    """The user's events in the journal's order, each with the rows and columns that it changed."""
    calendar = context.service.settings.calendar
    chosen = Filter.of(calendar, item_id=item_id, since=since, until=until, from_position=from_position)
    found = await context.fold(lambda: list(islice(history.steps(context.service, key, chosen, table), limit + 1)))
    steps = [seen(viewer, "step", one) for one in found[:limit]]
    return Json({"items": steps, "next_position": found[limit].position if found[limit:] else None})


@router.get("/state", response_model=PastState, dependencies=needs("read", limited="user"))
async def past_state(
    context: Context,
    viewer: Viewing,
    key: Readable,
    at: Annotated[Name, Query(description="A time, a day's end, or a position.")],
) -> Json:
    """The user's rows as they were. Nothing is written."""
    then = await context.fold(history.past, context.service, key, history.point(context.service, "at", at))
    progress = await context.read(learners.past_progress, context.service, str(user_of(key)), then)
    notes = seen(viewer, "past", {"left_out": then.left_out, "unreadable": then.unreadable})
    return Json({"at": then.instant, "progress": progress, "rows": history.by_table(then.state)} | notes)
