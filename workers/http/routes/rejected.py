"""Rejected messages."""

from dataclasses import replace

from fastapi import APIRouter

from tasks.ingest import rejected
from workers.http.access import needs
from workers.http.context import Context
from workers.http.inputs import Limit
from workers.http.pages import Listing, listing
from workers.http.responses import Json
from workers.http.routes.dead_letters import Choice, Filter, Number, Paged, RejectedKind

router = APIRouter(tags=["Dead letters"], dependencies=needs("operate"))


@router.get("/rejected", response_model=Listing[rejected.Rejected])
async def list_rejected(
    context: Context, chosen: Filter, paging: Paged, kind: RejectedKind | None = None, limit: Limit = 100
) -> Json:
    """Messages that were invalid, or that an inline projector refused."""
    asked = context.service, replace(chosen, kind=kind)
    found = await context.read(rejected.select, *asked, limit, paging)
    return Json(listing(found, paging.offset, await context.read(rejected.count, *asked)))


@router.post("/rejected/retry", response_model=rejected.Retried)
async def retry_rejected(context: Context, choice: Choice) -> Json:
    """Try to append rejected messages again."""
    return Json(await context.command(rejected.retry, context.service, choice.selection, choice.all))


@router.get("/rejected/{id}", response_model=rejected.WholeRejected)
async def show_rejected(context: Context, number: Number) -> Json:
    """One rejected message, with its bytes."""
    return Json(await context.read(rejected.show, context.service, number))
