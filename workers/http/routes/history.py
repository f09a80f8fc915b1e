"""A user's history and past state. These routes also work without the learning models."""

import datetime as dt
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from models.events.keys import user_of
from tasks.learning import learners, streaks
from tasks.queries import history
from tasks.queries.event_filter import Filter
from workers.http.access import Viewing, needs
from workers.http.context import Context
from workers.http.inputs import ItemFilter, Limit, Name, Order, Serial, Since, ToPosition, Until
from workers.http.pages import PositionPage
from workers.http.responses import Json
from workers.http.routes.users import Readable
from workers.http.visibility import seen

router = APIRouter(prefix="/users/{id:text}", tags=["Users"], dependencies=needs("read", limited="user"))


class PastState(BaseModel):
    at: dt.datetime
    date: dt.date = Field(description="The user's study day at that time.")
    timezone: str
    progress: learners.Progress | None  # None if the user had none, or if the learning models are off.
    rows: dict[str, list[dict[str, Any]]]
    left_out: dict[str, str]
    unreadable: dict[str, str]
    streak: streaks.Streak | None = Field(description="Given with `explain`, if the learning models are on.")


@router.get("/history", response_model=PositionPage[history.Step])
async def user_history(
    context: Context,
    viewer: Viewing,
    key: Readable,
    item_id: ItemFilter = None,
    table: Annotated[Name | None, Query(description="Only changes to this table.")] = None,
    since: Since = None,
    until: Until = None,
    from_position: Annotated[Serial, Query(description="Only events at or after this position.")] = 0,
    to_position: ToPosition = None,
    order: Order = "oldest",
    limit: Limit = 100,
) -> Json:
    """List the user's events, each with the rows and columns that it changed."""
    positions = {"from_position": from_position, "to_position": to_position}
    chosen = Filter.of(context.service.settings.calendar, item_id=item_id, since=since, until=until, **positions)
    found = await context.fold(history.page, context.service, key, chosen, table, limit + 1, order == "newest")
    steps = [seen(viewer, "step", one) for one in found[:limit]]
    return Json({"items": steps, "next_position": found[limit].position if found[limit:] else None})


@router.get("/state", response_model=PastState)
async def past_state(
    context: Context,
    viewer: Viewing,
    key: Readable,
    at: Annotated[Name, Query(description="A time, a position, or a date, which means the end of that study day.")],
    explain: Annotated[bool, Query(description="Also give the days and events behind the streak.")] = False,
) -> Json:
    """Show the user's rows as they were at an earlier time. Nothing is written.

    With `explain`, `streak` has the run of days, the missed day, the late and corrected events around them, and the
    figures `as_known` from the events that had arrived by then. The learner saw those figures, unless a projector was
    behind, its code has changed since, or a merge has been undone.
    """
    service = context.service
    then = await context.fold(learners.past, service, key, history.point("at", at))
    progress = await context.read(learners.past_progress, service, str(user_of(key)), then)
    streak = await context.fold(streaks.explained, service, key, then) if explain else None
    notes = seen(viewer, "past", {"left_out": then.left_out, "unreadable": then.unreadable})
    when = {"at": then.instant, "date": then.day, "timezone": then.timezone}
    return Json(when | {"progress": progress, "rows": history.by_table(then.state), "streak": streak} | notes)
