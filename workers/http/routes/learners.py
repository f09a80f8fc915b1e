"""A learner's progress, due reviews and daily statistics. These routes answer 404 if the learning models are off."""

from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import create_model

from models import DailyStats
from models.events.keys import user_of
from tasks.learning.learners import DueReview, Learner, Progress
from tasks.queries.groups import People
from workers.http.access import named_sight, needs
from workers.http.context import Context, ServerContext
from workers.http.inputs import Limit, Offset
from workers.http.pages import Page, page
from workers.http.responses import Json
from workers.http.routes.users import readable
from workers.http.tokens import Access

_COLUMNS: dict[str, Any] = {name: (kind, ...) for name, kind in DailyStats.__annotations__.items()}
Day: Any = create_model("DailyStats", **_COLUMNS)

router = APIRouter(prefix="/users/{id:text}", tags=["Users"], dependencies=needs("read", limited="groups"))


def _with_rows_in(name: str) -> Any:
    """A dependency that gives the user's key, if the token may read that user's rows of this table or view."""

    async def people(context: ServerContext, access: Access) -> People:
        sight = await context.read(named_sight, context.service, access, name)
        listing = tuple(one for one in access.groups or () if one.group.lists(name))
        return People(access.own, listing) if sight.is_whole else sight.people

    return readable(people)


def _learner(context: ServerContext, key: str) -> Learner:
    return Learner(context.service, str(user_of(key)))


@router.get("/progress", response_model=Progress)
async def progress(context: Context, key: Annotated[str, _with_rows_in("user_progress_view")]) -> Json:
    """Show the user's row of `user_progress_view`. The answer is 404 if the user has none."""
    return Json(await context.read(_learner(context, key).progress))


@router.get("/due", response_model=Page[DueReview])
async def due(
    context: Context, key: Annotated[str, _with_rows_in("review_calendar_view")], limit: Limit = 100, offset: Offset = 0
) -> Json:
    """List the user's reviews that are due today or overdue, the oldest first."""
    return Json(page(await context.read(_learner(context, key).due, limit + 1, offset), limit, offset))


@router.get("/stats", response_model=Page[Day])
async def stats(
    context: Context, key: Annotated[str, _with_rows_in("learning_stats_daily")], limit: Limit = 100, offset: Offset = 0
) -> Json:
    """List the user's rows of `learning_stats_daily`, the newest first."""
    return Json(page(await context.read(_learner(context, key).days, limit + 1, offset), limit, offset))
