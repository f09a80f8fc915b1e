"""Pause and resume, rebuild and verify."""

import asyncio
from time import monotonic
from typing import Annotated
from uuid import UUID

from fastapi import APIRouter, Body, Path, Query
from pydantic import Field

from tasks import control, rebuild_runs, rebuilds
from tasks.errors import Problem
from tasks.work import MAINTENANCE_QUEUE, Work
from workers import bootstrap
from workers.http.answers import Json
from workers.http.desk import AtDesk
from workers.http.inputs import MAX_PAGE, Name, Serial, Strict, Timeout

_VERIFY_SECONDS = 20

router = APIRouter(tags=["Projectors"])


class Projectors(Strict):
    projectors: list[Name] = Field([], min_length=1, max_length=MAX_PAGE, description="Default: all that keep rows.")


class Rebuild(Projectors):
    user_id: Name | None = None
    from_position: Serial = Field(0, description="Only keys with an event at or after it.")
    batch_size: int | None = Field(None, ge=1, le=rebuild_runs.MAX_BATCH_SIZE)
    parallelism: int | None = Field(None, ge=1, le=rebuild_runs.MAX_PARALLELISM)
    adopt: bool = Field(False, description="First accept this server's version, even an older one.")


class Verify(Strict):
    projector: Name | None = None
    user_id: Name | None = None
    repair: bool = False


@router.post("/projectors/{name}/pause")
async def pause(desk: AtDesk, name: Name) -> Json:
    """Stop a projector once its batches in flight have ended. Its events wait in the journal."""
    return Json(await desk.command(control.pause, desk.service, name))


@router.post("/projectors/{name}/resume")
async def resume(desk: AtDesk, name: Name) -> Json:
    """Let a paused projector go on."""
    return Json(await desk.command(control.resume, desk.service, name))


@router.post("/rebuilds", status_code=202)
async def start_rebuilds(desk: AtDesk, asked: Rebuild) -> Json:
    """Start a rebuild of each projector on the workers. Follow them with `GET /api/rebuilds`."""
    ids = await desk.command(rebuild_runs.request, desk.service, **asked.model_dump())
    return Json({"items": await desk.read(rebuilds.progress, desk.service.database, ids)}, 202)


@router.get("/rebuilds")
async def list_rebuilds(desk: AtDesk, ids: Annotated[tuple[Serial, ...], Query(alias="id")] = ()) -> Json:
    """The progress of these rebuilds, or of all that are running."""
    return Json({"items": await desk.read(rebuilds.progress, desk.service.database, ids or None)})


@router.post("/rebuilds/cancel")
async def cancel_rebuilds(desk: AtDesk, asked: Projectors) -> Json:
    """End running rebuilds. The keys that were mended stay mended."""
    return Json({"items": await desk.command(rebuilds.cancel, desk.service, asked.projectors)})


@router.post("/verify", responses={202: {"description": "Not finished; ask `GET /api/verify/{id}`."}})
async def verify(
    desk: AtDesk, asked: Annotated[Verify | None, Body()] = None, timeout: Timeout = _VERIFY_SECONDS
) -> Json:
    """Have a worker compare the tables with the journal, and give the first 1,000 differences."""
    asked = asked or Verify()
    desk.service.registry.with_rows([asked.projector] if asked.projector else [])
    work = Work("projections.verify", MAINTENANCE_QUEUE, asked.model_dump(exclude_none=True))
    return await verify_outcome(desk, UUID(await desk.command(bootstrap.broker().submit, work)), timeout)


@router.get("/verify/{id}", responses={202: {"description": "Not finished, or not known."}})
async def verify_outcome(desk: AtDesk, task: Annotated[UUID, Path(alias="id")], timeout: Timeout = 0) -> Json:
    """The report of a verify that took longer than its request. It is kept for a day."""
    ends = monotonic() + timeout
    while (report := await desk.poll(bootstrap.broker().result, str(task))) is None and monotonic() < ends:
        await asyncio.sleep(0.1)
    if isinstance(report, Problem):
        raise report
    return Json({"id": task, "finished": report is not None, "report": report}, 202 if report is None else 200)
