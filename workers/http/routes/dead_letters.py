"""Dead letters."""

from dataclasses import replace
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Depends, Path, Query
from pydantic import Field, model_validator

from tasks.journal.selection import Paging, Selection
from tasks.projection import dead_letters
from workers.fleet import remote_commands
from workers.http.access import needs
from workers.http.context import Context
from workers.http.inputs import (
    MAX_PAGE,
    BodySerial,
    Limit,
    Name,
    Offset,
    Order,
    OtherKey,
    ProjectorFilter,
    Serial,
    Strict,
    UserFilter,
)
from workers.http.outcomes import reported, with_outcome
from workers.http.pages import Items, Listing, listing
from workers.http.responses import Json
from workers.outcomes.repairs import of_dead_letters

router = APIRouter(tags=["Dead letters"], dependencies=needs("operate"))
State = Literal["retrying", "dead", "resolved", "discarded"]
LetterKind = Literal["fold", "conflict", "message", "row"]
RejectedKind = Literal["invalid", "refused"]
Number = Annotated[Serial, Path(alias="id", description="The `id` from the list.")]
ErrorFilter = Annotated[Name | None, Field(description="Text to find in the error, in any letter case.")]


class Choice(Strict):
    """Every given field must match. An empty `ids` is refused, so that it cannot be mistaken for "all"."""

    ids: list[BodySerial] = Field([], min_length=1, max_length=MAX_PAGE, description="Only these ids.", examples=[[1]])
    projector: ProjectorFilter = None
    user_id: UserFilter = None
    ordering_key: OtherKey = None
    error: ErrorFilter = None
    kind: LetterKind | RejectedKind | None = Field(None, description="Only this kind.")
    to_id: BodySerial | None = Field(None, description="Skip higher ids, which arrived after you read the list.")
    all: bool = Field(False, description="Select everything. Required if there is no other condition.")

    @model_validator(mode="after")
    def _require_a_condition(self) -> Self:
        if not (self.ids or self.projector or self.user_id or self.ordering_key or self.error or self.kind or self.all):
            raise ValueError('say which: give ids, a filter, or "all": true')
        return self

    @property
    def selection(self) -> Selection:
        return Selection(self.ids, self.projector, self.user_id, self.error, self.kind, self.ordering_key, self.to_id)


async def _filter(
    projector: ProjectorFilter = None,
    user_id: UserFilter = None,
    ordering_key: OtherKey = None,
    error: ErrorFilter = None,
) -> Selection:
    return Selection((), projector, user_id, error, ordering_key=ordering_key)


async def _paging(offset: Offset = 0, order: Order = "oldest") -> Paging:
    return Paging(offset, order == "newest")


Filter = Annotated[Selection, Depends(_filter)]
Attempts = with_outcome(Items[remote_commands.Attempt])
Paged = Annotated[Paging, Depends(_paging)]


@router.get("/dead-letters", response_model=Listing[dead_letters.DeadLetter])
async def list_dead_letters(
    context: Context,
    chosen: Filter,
    paging: Paged,
    kind: Annotated[LetterKind | None, Query(description="Only this kind.")] = None,
    state: Annotated[tuple[State, ...], Query(description="Only these states.")] = ("dead",),
    limit: Limit = 100,
) -> Json:
    """List dead letters.

    The kinds are `fold` (a fold failed on an event), `conflict` (an `event_id` was reused with other content),
    `message` (a reaction's message was refused) and `row` (a row of a mirror or derived table failed).
    """
    asked = context.service, replace(chosen, kind=kind), state
    found = await context.read(dead_letters.select, *asked, limit, paging)
    return Json(listing(found, paging.offset, await context.read(dead_letters.count, *asked)))


@router.post("/dead-letters/retry", response_model=Attempts)
async def retry_dead_letters(context: Context, choice: Choice) -> Json:
    """Have the workers retry the selected dead letters.

    Each item has the dead letter's new `state`, the `outcome` of its key's refold, and `next_id` if another event now
    parks the key.
    """
    attempts = await context.command(remote_commands.retry_dead_letters, choice.selection, choice.all)
    return reported({"items": attempts}, of_dead_letters("resolved", attempts))


@router.post("/dead-letters/discard", response_model=Attempts)
async def discard_dead_letters(context: Context, choice: Choice) -> Json:
    """Make the projector skip the selected events permanently, and apply their keys' later events."""
    attempts = await context.command(remote_commands.discard_dead_letters, choice.selection, choice.all)
    return reported({"items": attempts}, of_dead_letters("discarded", attempts))


@router.get("/dead-letters/{id}", response_model=dead_letters.WholeDeadLetter)
async def show_dead_letter(context: Context, number: Number) -> Json:
    """Show one dead letter, with its event and traceback."""
    return Json(await context.read(dead_letters.show, context.service, number))
