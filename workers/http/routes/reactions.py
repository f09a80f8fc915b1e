"""Mirrors and messages."""

from dataclasses import dataclass

from fastapi import APIRouter

from tasks.operations import control
from tasks.reactions import deployment, status
from workers.http.access import needs
from workers.http.context import Context
from workers.http.inputs import Name
from workers.http.pages import Items
from workers.http.responses import Json

router = APIRouter(prefix="/reactions", tags=["Reactions"], dependencies=needs("operate"))


@dataclass
class Resending:
    reaction: str
    resending: bool


@router.get("", response_model=Items[status.ReactionStatus])
async def list_reactions(context: Context) -> Json:
    """Each reaction, with what waits and what fails."""
    return Json({"items": await context.read(status.status, context.service)})


@router.post("/{name}/pause", response_model=control.Paused)
async def pause_reaction(context: Context, name: Name) -> Json:
    """Stop sending. Nothing is lost meanwhile."""
    return Json(await context.command(control.pause, context.service, deployment.declared(context.service, name).name))


@router.post("/{name}/resume", response_model=control.Paused)
async def resume_reaction(context: Context, name: Name) -> Json:
    """Go on sending, and retry at once whatever is failing."""
    return Json(await context.command(control.resume, context.service, deployment.declared(context.service, name).name))


@router.post("/{name}/resend", response_model=Resending)
async def resend_mirror(context: Context, name: Name) -> Json:
    """Make a mirror send every row again."""
    return Json(await context.command(deployment.resend, context.service, name))
