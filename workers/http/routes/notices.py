"""What is odd about the accepted events: their types, their notices and their gaps."""

from typing import Annotated, Self

from fastapi import APIRouter, Query
from pydantic import Field, model_validator

from tasks.ingest import notices
from tasks.journal import gaps
from tasks.queries import event_types
from tasks.queries.gaps import Gap, oldest
from workers.http.access import needs
from workers.http.context import Context
from workers.http.inputs import BodySerial, Limit, Name, Offset, Strict
from workers.http.outcomes import reported, with_outcome
from workers.http.pages import Items, Listing, listing
from workers.http.responses import Json
from workers.outcomes import notices as outcomes

router = APIRouter(tags=["Events"])


class NoticeChoice(Strict):
    """Every field that is given must match."""

    event_type: Name | None = None
    kind: Name | None = None
    position: BodySerial | None = Field(None, description="As it was listed. A notice that has had events since stays.")
    all: bool = Field(False, description="Needed to choose every one.")

    @model_validator(mode="after")
    def _require_a_condition(self) -> Self:
        if not (self.event_type or self.kind or self.all):
            raise ValueError('say which: give an event_type, a kind, or "all": true')
        return self


@router.get("/event-types", response_model=Items[event_types.EventType], dependencies=needs("operate"))
async def list_event_types(context: Context) -> Json:
    """Every type that was received, with its count, what handles it, and its notices. It reads the whole journal."""
    return Json({"items": await context.command(event_types.received, context.service)})


@router.get("/notices", response_model=Listing[event_types.Notice], dependencies=needs("operate"))
async def list_notices(context: Context, limit: Limit = 100, offset: Offset = 0) -> Json:
    """Accepted events that were probably not meant as they were read, by kind and type, the latest first."""
    found = await context.read(event_types.noticed, context.service)
    return Json(listing(found[offset : offset + limit], offset, len(found)))


@router.post(
    "/notices/dismiss",
    response_model=with_outcome(notices.Dismissed, "DismissedNotices"),
    dependencies=needs("operate"),
)
async def dismiss_notices(context: Context, choice: NoticeChoice) -> Json:
    """Remove notices. One comes back when a new event causes it."""
    chosen = choice.event_type, choice.kind, choice.position, choice.all
    counts = await context.command(notices.dismiss, context.service, *chosen)
    return reported(counts, outcomes.dismissed(counts))


@router.get("/gaps", response_model=Listing[Gap], dependencies=needs("operate"))
async def list_gaps(
    context: Context,
    older_than: Annotated[float, Query(ge=0, le=10**9, description="Only gaps at least this many seconds old.")] = 0,
    limit: Limit = 100,
    offset: Offset = 0,
) -> Json:
    """The versions of each aggregate that never arrived, the oldest gap first."""
    found = await context.read(oldest, context.service, older_than, limit, offset)
    return Json(listing(found, offset, await context.read(gaps.count, context.service.database, older_than)))
