"""What is odd about the accepted events: their types, their notices and their gaps."""

from typing import Annotated

from fastapi import APIRouter, Query

from tasks.journal import gaps
from tasks.queries import event_types
from workers.http.access import needs
from workers.http.context import Context
from workers.http.inputs import Limit, Offset
from workers.http.pages import Items, Listing, listing
from workers.http.responses import Json

router = APIRouter(tags=["Events"])


@router.get("/event-types", response_model=Items[event_types.EventType], dependencies=needs("operate"))
async def list_event_types(context: Context) -> Json:
    """Every type that was received, with its count, what handles it, and its notices. It reads the whole journal."""
    return Json({"items": await context.command(event_types.received, context.service)})


@router.get("/notices", response_model=Listing[event_types.Notice], dependencies=needs("operate"))
async def list_notices(context: Context, limit: Limit = 100, offset: Offset = 0) -> Json:
    """Accepted events that were probably not meant as they were read, by kind and type, the latest first."""
    found = await context.read(event_types.noticed, context.service)
    return Json(listing(found[offset : offset + limit], offset, len(found)))


@router.get("/gaps", response_model=Listing[gaps.Gap], dependencies=needs("operate"))
async def list_gaps(
    context: Context,
    older_than: Annotated[float, Query(ge=0, le=10**9, description="Only gaps at least this many seconds old.")] = 0,
    limit: Limit = 100,
    offset: Offset = 0,
) -> Json:
    """The versions of each aggregate that never arrived, the oldest gap first."""
    found = await context.read(gaps.oldest, context.service.database, older_than, limit, offset)
    return Json(listing(found, offset, await context.read(gaps.count, context.service.database, older_than)))
