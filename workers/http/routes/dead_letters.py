"""Dead letters and rejected messages."""

from typing import Annotated, Literal, Self

from fastapi import APIRouter, Depends, Path, Query
from pydantic import Field, model_validator

from tasks import dead_letters, rejected
from tasks.selection import Selection
from workers import fleet
from workers.http.answers import Json
from workers.http.desk import AtDesk
from workers.http.inputs import MAX_PAGE, Limit, Listed, Name, Serial, Strict

router = APIRouter(tags=["Dead letters"])
State = Literal["retrying", "dead", "resolved", "discarded"]
Number = Annotated[Serial, Path(alias="id")]


class Choice(Strict):
    """Every part that is given must match. An empty `ids` is refused, since it would be taken for no condition."""

    ids: list[Listed] = Field([], min_length=1, max_length=MAX_PAGE, examples=[[1]])
    projector: Name | None = None
    user_id: Name | None = None
    error: Name | None = Field(None, description="Text to find in the error, in any letter case.")
    all: bool = Field(False, description="Needed to choose every one.")

    @model_validator(mode="after")
    def _deliberate(self) -> Self:
        if not (self.ids or self.projector or self.user_id or self.error or self.all):
            raise ValueError('say which: give ids, a filter, or "all": true')
        return self

    @property
    def selection(self) -> Selection:
        return Selection(self.ids, self.projector, self.user_id, self.error)


async def _filter(projector: Name | None = None, user_id: Name | None = None, error: Name | None = None) -> Selection:
    return Selection((), projector, user_id, error)


Filter = Annotated[Selection, Depends(_filter)]


@router.get("/dead-letters")
async def list_dead_letters(
    desk: AtDesk, chosen: Filter, state: Annotated[tuple[State, ...], Query()] = ("dead",), limit: Limit = 100
) -> Json:
    """Dead letters, the oldest first. `more` tells whether `limit` cut the list."""
    found = await desk.read(dead_letters.select, desk.service, chosen, state, limit + 1)
    return Json({"items": found[:limit], "more": len(found) > limit})


@router.post("/dead-letters/retry")
async def retry_dead_letters(desk: AtDesk, choice: Choice) -> Json:
    """Have the workers refold each letter's key, and give each outcome."""
    return Json({"items": await desk.command(fleet.retry_dead_letters, choice.selection, choice.all)})


@router.post("/dead-letters/discard")
async def discard_dead_letters(desk: AtDesk, choice: Choice) -> Json:
    """The projector does without these events for good, and their keys go on."""
    return Json({"items": await desk.command(fleet.discard_dead_letters, choice.selection, choice.all)})


@router.get("/dead-letters/{id}")
async def show_dead_letter(desk: AtDesk, number: Number) -> Json:
    """One letter, with its event and its traceback."""
    return Json(await desk.read(dead_letters.show, desk.service, number))


@router.get("/rejected")
async def list_rejected(desk: AtDesk, chosen: Filter, limit: Limit = 100) -> Json:
    """Messages that the journal refused, the oldest first."""
    found = await desk.read(rejected.select, desk.service, chosen, limit + 1)
    return Json({"items": found[:limit], "more": len(found) > limit})


@router.post("/rejected/retry")
async def retry_rejected(desk: AtDesk, choice: Choice) -> Json:
    """Offer rejected messages to the journal again."""
    return Json(await desk.command(rejected.retry, desk.service, choice.selection, choice.all))


@router.get("/rejected/{id}")
async def show_rejected(desk: AtDesk, number: Number) -> Json:
    """One rejected message, with its bytes."""
    return Json(await desk.read(rejected.show, desk.service, number))
