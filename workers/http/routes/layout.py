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

router = APIRouter(tags=["Tables"])


@router.get("/map", response_model=Items[table_map.MapNode], dependencies=needs("operate"))
async def show_map(context: Context) -> Json:
    """Each projector, derived table, rollup and reaction, with its inputs, its state and what holds it up."""
    reading = await context.readings.within(context.service.timing.health_answer)
    live = {name: one.report() for name, one in context.feed.projectors.items()}
    return Json({"items": await context.read(table_map.nodes, context.service, reading, live)})


@router.get("/inbox", response_model=inbox.InboxState, dependencies=needs("operate"))
async def show_inbox(context: Context) -> Json:
    """How many entries wait in the inbox, since when, and why."""
    return Json(await context.read(inbox.state, context.service))


@router.get("/inbox/entries", response_model=inbox.InboxPage, dependencies=needs("operate"))
async def list_inbox(
    context: Context,
    limit: Limit = 100,
    cursor: Annotated[Serial, Query(description="The last page's `next_cursor`.")] = 0,
) -> Json:
    """The entries that wait, the oldest first, with the types and keys of their events."""
    return Json(await context.tables(inbox.page, context.service, cursor, limit))
