"""How the tables depend on each other, and what waits in the inbox."""

from typing import Annotated

from fastapi import APIRouter, Query

from tasks.inbox import listing as inbox
from workers.http import table_map
from workers.http.access import needs
from workers.http.context import Context
from workers.http.inputs import Limit, Serial
from workers.http.pages import Items
from workers.http.responses import Json

router = APIRouter(tags=["Tables"], dependencies=needs("operate"))


@router.get("/map", response_model=Items[table_map.MapNode])
async def show_map(context: Context) -> Json:
    """List each projector, derived table, rollup and reaction, with its inputs and its state.

    `held_by` names the upstream nodes that are not running normally, and `lag_seconds` includes their lag.
    """
    reading = await context.readings.within(context.service.timing.health_answer)
    return Json({"items": await context.read(table_map.nodes, context.service, reading, context.feed.statuses())})


@router.get("/inbox", response_model=inbox.InboxState)
async def show_inbox(context: Context) -> Json:
    """Show how many entries are waiting in the inbox, since when, and why."""
    return Json(await context.read(inbox.state, context.service))


@router.get("/inbox/entries", response_model=inbox.InboxPage)
async def list_inbox(
    context: Context,
    limit: Limit = 100,
    cursor: Annotated[Serial, Query(description="The previous page's `next_cursor`.")] = 0,
) -> Json:
    """List the waiting inbox entries, the oldest first, with the types and keys of their events."""
    return Json(await context.tables(inbox.page, context.service, cursor, limit))
