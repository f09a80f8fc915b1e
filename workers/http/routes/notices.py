"""Event types, notices and gaps."""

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

router = APIRouter(tags=["Events"], dependencies=needs("operate"))


class NoticeChoice(Strict):
    """Every given field must match."""

    event_type: Name | None = Field(None, description="Only notices about this event type.")
    kind: Name | None = Field(None, description="Only notices of this kind.")
    position: BodySerial | None = Field(None, description="The notice's `position` when you listed it.")
    all: bool = Field(False, description="Select everything. Required if there is no other condition.")

    @model_validator(mode="after")
    def _require_a_condition(self) -> Self:
        if not (self.event_type or self.kind or self.all):
            raise ValueError('say which: give an event_type, a kind, or "all": true')
        return self


@router.get("/event-types", response_model=Items[event_types.EventType])
async def list_event_types(context: Context) -> Json:
    """List every received event type, with its count, its handlers and its notices. This reads the whole journal."""
    return Json({"items": await context.command(event_types.received, context.service)})


@router.get("/notices", response_model=Listing[event_types.Notice])
async def list_notices(context: Context, limit: Limit = 100, offset: Offset = 0) -> Json:
    """List notices about events that were accepted but probably not intended, the latest first."""
    found = await context.read(event_types.noticed, context.service)
    return Json(listing(found[offset : offset + limit], offset, len(found)))


@router.post("/notices/dismiss", response_model=with_outcome(notices.Dismissed, "DismissedNotices"))
async def dismiss_notices(context: Context, choice: NoticeChoice) -> Json:
    """Dismiss notices. A notice returns when a new event causes it.

    With `position`, a notice that has had newer events stays, and is counted in `renewed`.
    """
    chosen = choice.event_type, choice.kind, choice.position, choice.all
    counts = await context.command(notices.dismiss, context.service, *chosen)
    return reported(counts, outcomes.dismissed(counts))


@router.get("/gaps", response_model=Listing[Gap])
async def list_gaps(
    context: Context,
    older_than: Annotated[float, Query(ge=0, le=10**9, description="Only gaps at least this many seconds old.")] = 0,
    limit: Limit = 100,
    offset: Offset = 0,
) -> Json:
    """List the aggregate versions that never arrived, the oldest gap first."""
    found = await context.read(oldest, context.service, older_than, limit, offset)
    return Json(listing(found, offset, await context.read(gaps.count, context.service.database, older_than)))
