"""Listing, pausing and resending reactions."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Path

from tasks.operations import control
from tasks.reactions import deployment, status
from workers.http.access import needs
from workers.http.context import Context
from workers.http.inputs import Name
from workers.http.outcomes import reported, with_outcome
from workers.http.pages import Items
from workers.http.responses import Json
from workers.http.routes.projectors import Paused
from workers.outcomes.control import of_pause, of_resend

ReactionName = Annotated[Name, Path(description="The reaction's name.")]

router = APIRouter(prefix="/reactions", tags=["Reactions"], dependencies=needs("operate"))


@dataclass
class Resending:
    reaction: str
    resending: bool


@router.get("", response_model=Items[status.ReactionStatus])
async def list_reactions(context: Context) -> Json:
    """List the reactions, each with its waiting and failing messages."""
    return Json({"items": await context.read(status.status, context.service)})


@router.post("/{name}/pause", response_model=Paused)
async def pause_reaction(context: Context, name: ReactionName) -> Json:
    """Pause a reaction. Its messages wait, and none is lost."""
    result = await context.command(control.pause, context.service, deployment.declared(context.service, name).name)
    return reported(result, of_pause(result))


@router.post("/{name}/resume", response_model=Paused)
async def resume_reaction(context: Context, name: ReactionName) -> Json:
    """Resume a reaction, and retry its failing messages at once."""
    result = await context.command(control.resume, context.service, deployment.declared(context.service, name).name)
    return reported(result, of_pause(result))


@router.post("/{name}/resend", response_model=with_outcome(Resending))
async def resend_mirror(context: Context, name: ReactionName) -> Json:
    """Make a mirror send every row again."""
    return reported(await context.command(deployment.resend, context.service, name), of_resend(name))
