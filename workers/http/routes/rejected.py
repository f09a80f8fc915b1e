"""Rejected messages."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query

from tasks.ingest import rejected
from workers.http.access import needs
from workers.http.context import Context
from workers.http.inputs import Limit
from workers.http.outcomes import reported, with_outcome
from workers.http.pages import Listing, listing
from workers.http.responses import Json
from workers.http.routes.dead_letters import Choice, Filter, Number, Paged, RejectedKind
from workers.outcomes import rejected as outcomes

router = APIRouter(tags=["Dead letters"], dependencies=needs("operate"))


@router.get("/rejected", response_model=Listing[rejected.Rejected])
async def list_rejected(
    context: Context,
    chosen: Filter,
    paging: Paged,
    kind: Annotated[RejectedKind | None, Query(description="Only this kind.")] = None,
    state: Annotated[rejected.State, Query(description="`resent` means sent correctly since.")] = "open",
    limit: Limit = 100,
) -> Json:
    """List rejected messages: those that were `invalid`, and those that an inline projector `refused`."""
    asked = context.service, replace(chosen, kind=kind)
    found = await context.read(rejected.select, *asked, limit, paging, state)
    return Json(listing(found, paging.offset, await context.read(rejected.count, *asked, state)))


@router.post("/rejected/retry", response_model=with_outcome(rejected.Retried))
async def retry_rejected(context: Context, choice: Choice) -> Json:
    """Try again to append the selected messages."""
    counts = await context.command(rejected.retry, context.service, choice.selection, choice.all)
    return reported(counts, outcomes.retried(counts))


@router.post("/rejected/dismiss", response_model=with_outcome(rejected.Dismissed))
async def dismiss_rejected(context: Context, choice: Choice) -> Json:
    """Stop counting the selected messages as open.

    A message that is only waiting for a damaged archive segment or an erasure stays open, and is counted in `waiting`.
    `closed` counts the messages that were no longer open.
    """
    counts = await context.command(rejected.dismiss, context.service, choice.selection, choice.all)
    return reported(counts, outcomes.dismissed(counts))


@router.get("/rejected/{id}", response_model=rejected.WholeRejected)
async def show_rejected(context: Context, number: Number) -> Json:
    """Show one rejected message, with its bytes."""
    return Json(await context.read(rejected.show, context.service, number))
