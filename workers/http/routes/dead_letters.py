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
from workers.http.inputs import MAX_PAGE, BodySerial, Limit, Name, Offset, Order, OtherKey, Serial, Strict
from workers.http.outcomes import reported, with_outcome
from workers.http.pages import Items, Listing, listing
from workers.http.responses import Json
from workers.outcomes.repairs import of_dead_letters

router = APIRouter(tags=["Dead letters"], dependencies=needs("operate"))
State = Literal["retrying", "dead", "resolved", "discarded"]
LetterKind = Literal["fold", "conflict", "message", "row"]
RejectedKind = Literal["invalid", "refused"]
Number = Annotated[Serial, Path(alias="id")]


class Choice(Strict):
    """Every field that is given must match. An empty `ids` is refused, since it would be taken for no condition."""

    ids: list[BodySerial] = Field([], min_length=1, max_length=MAX_PAGE, examples=[[1]])
    projector: Name | None = None
    user_id: Name | None = None
    ordering_key: OtherKey = None
    error: Name | None = Field(None, description="Text to find in the error, in any letter case.")
    kind: LetterKind | RejectedKind | None = None
    to_id: BodySerial | None = Field(None, description="Leave out those that came after this one.")
    all: bool = Field(False, description="Needed to choose every one.")

    @model_validator(mode="after")
    def _require_a_condition(self) -> Self:
        if not (self.ids or self.projector or self.user_id or self.ordering_key or self.error or self.kind or self.all):
            raise ValueError('say which: give ids, a filter, or "all": true')
        return self

    @property
    def selection(self) -> Selection:
        return Selection(self.ids, self.projector, self.user_id, self.error, self.kind, self.ordering_key, self.to_id)


async def _filter(
    projector: Name | None = None, user_id: Name | None = None, ordering_key: OtherKey = None, error: Name | None = None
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
    kind: LetterKind | None = None,
    state: Annotated[tuple[State, ...], Query()] = ("dead",),
    limit: Limit = 100,
) -> Json:
    """Dead letters: events that a fold failed on, conflicts on an event_id, and messages that were refused."""
    asked = context.service, replace(chosen, kind=kind), state
    found = await context.read(dead_letters.select, *asked, limit, paging)
    return Json(listing(found, paging.offset, await context.read(dead_letters.count, *asked)))


@router.post("/dead-letters/retry", response_model=Attempts)
async def retry_dead_letters(context: Context, choice: Choice) -> Json:
    """Have the workers refold each letter's key, and give each outcome."""
    attempts = await context.command(remote_commands.retry_dead_letters, choice.selection, choice.all)
    return reported({"items": attempts}, of_dead_letters("resolved", attempts))


@router.post("/dead-letters/discard", response_model=Attempts)
async def discard_dead_letters(context: Context, choice: Choice) -> Json:
    """Make the projector skip these events permanently, and apply their keys' later events."""
    attempts = await context.command(remote_commands.discard_dead_letters, choice.selection, choice.all)
    return reported({"items": attempts}, of_dead_letters("discarded", attempts))


@router.get("/dead-letters/{id}", response_model=dead_letters.WholeDeadLetter)
async def show_dead_letter(context: Context, number: Number) -> Json:
    """One letter, with its event and its traceback."""
    return Json(await context.read(dead_letters.show, context.service, number))
