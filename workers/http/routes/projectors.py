"""Pausing, replaying, rebuilding and verifying projectors."""

from dataclasses import dataclass
from typing import Annotated, Any
from uuid import UUID

from fastapi import APIRouter, Body, Path, Query
from pydantic import Field

from models.events.keys import SLOTS
from tasks.broker.progress import TaskProgress
from tasks.db.arguments import key_of, one_key
from tasks.db.errors import Problem
from tasks.operations import control
from tasks.operations.verification import VerifyReport
from tasks.refold import rebuild_jobs
from tasks.runtime.wakeups import MAINTENANCE_QUEUE, Work
from workers import bootstrap
from workers.fleet import remote_commands
from workers.http.access import needs
from workers.http.context import Context
from workers.http.inputs import MAX_PAGE, Name, OtherKey, ProjectorFilter, Serial, Strict, Timeout, UserFilter
from workers.http.outcomes import reported, with_outcome
from workers.http.pages import Items
from workers.http.responses import Json
from workers.outcomes.control import of_cancelled, of_lanes, of_pause, of_started
from workers.outcomes.repairs import of_replay

_VERIFY_SECONDS = 20

ProjectorName = Annotated[Name, Path(description="The projector's name.")]

router = APIRouter(tags=["Projectors"], dependencies=needs("operate"))


class Projectors(Strict):
    projectors: list[Name] = Field([], min_length=1, max_length=MAX_PAGE, description="Projector names. Default: all.")


class RebuildRequest(Projectors):
    user_id: UserFilter = None
    from_position: Serial = Field(0, description="Only keys with an event at or after this position.")
    batch_size: int | None = Field(None, ge=1, le=rebuild_jobs.MAX_BATCH_SIZE, description="Events per chunk.")
    parallelism: int | None = Field(
        None, ge=1, le=rebuild_jobs.MAX_PARALLELISM, description="Chunks at once per projector. Default: its lanes."
    )
    adopt: bool = Field(False, description="First adopt this server's version of the projector, even if it is older.")


class Cancellation(Projectors):
    id: Serial | None = Field(None, description="Only this rebuild, not a later one of the same projector.")


class Key(Strict):
    user_id: UserFilter = None
    ordering_key: OtherKey = None


class Verify(Key):
    projector: ProjectorFilter = None
    repair: bool = Field(False, description="Also correct the rows that differ.")


class Lanes(Strict):
    lanes: int = Field(ge=1, le=SLOTS, description="The number of lanes.")


@dataclass
class Refolded:
    outcome: str
    rows_changed: int
    error: str | None


@dataclass
class Replayed:
    ordering_key: str
    ok: bool
    projectors: dict[str, Refolded]


@dataclass
class Verification:
    id: UUID
    finished: bool
    report: VerifyReport | None
    progress: TaskProgress | None  # Given until the verification has finished.


Rebuilds = Items[rebuild_jobs.Rebuild]
ChangedRebuilds = with_outcome(Rebuilds, "ChangedRebuilds")
Paused = with_outcome(control.Paused)
_UNFINISHED: dict[int | str, Any] = {202: {"model": Verification, "description": "Not finished; see `progress`."}}


@router.post("/projectors/{name}/pause", response_model=Paused)
async def pause(context: Context, name: ProjectorName) -> Json:
    """Pause a projector once its running batches have ended. Its events wait in the journal."""
    return reported(result := await context.command(control.pause, context.service, name), of_pause(result))


@router.post("/projectors/{name}/resume", response_model=Paused)
async def resume(context: Context, name: ProjectorName) -> Json:
    """Resume a paused projector. `parked_at_cap` is given if the next key that fails will pause it again."""
    return reported(result := await context.command(control.resume, context.service, name), of_pause(result))


@router.post("/projectors/{name}/lanes", status_code=202, response_model=with_outcome(Lanes, "RequestedLanes"))
async def set_lanes(context: Context, name: ProjectorName, asked: Lanes) -> Json:
    """Change how many workers can fold a projector at once. The answer is 202, and the workers make the change."""
    await context.command(control.set_lanes, context.service, name, asked.lanes)
    return reported(asked.model_dump(), of_lanes(name, asked.lanes, changed=False), 202)


@router.post("/replay", response_model=with_outcome(Replayed))
async def replay(context: Context, asked: Key) -> Json:
    """Have a worker refold one user or key in every projector, and release it if it is parked."""
    key = one_key(asked.user_id, asked.ordering_key)
    result = await context.command(remote_commands.run_one, "replay", ordering_key=key)
    return reported(result, of_replay(result))


@router.post("/rebuilds", status_code=202, response_model=ChangedRebuilds)
async def start_rebuilds(context: Context, asked: RebuildRequest) -> Json:
    """Start a rebuild of each projector on the workers. Follow the progress with `GET /api/rebuilds`."""
    ids = await context.command(rebuild_jobs.request, context.service, **asked.model_dump())
    started = await context.read(rebuild_jobs.progress, context.service.database, ids)
    return reported({"items": started}, of_started(started), 202)


@router.get("/rebuilds", response_model=Rebuilds)
async def list_rebuilds(
    context: Context,
    ids: Annotated[tuple[Serial, ...], Query(alias="id", description="Only these rebuilds.")] = (),
    latest: Annotated[bool, Query(description="List each projector's last rebuild.")] = False,
) -> Json:
    """Show the progress of rebuilds, by default of those that are running."""
    if latest:
        ids += tuple(await context.read(rebuild_jobs.latest_ids, context.service.database)) or (0,)
    return Json({"items": await context.read(rebuild_jobs.progress, context.service.database, ids or None)})


@router.post("/rebuilds/cancel", response_model=ChangedRebuilds)
async def cancel_rebuilds(context: Context, asked: Cancellation) -> Json:
    """Cancel running rebuilds. Keys that were already refolded keep their new rows."""
    ended = await context.command(rebuild_jobs.cancel, context.service, asked.projectors, asked.id)
    return reported({"items": ended}, of_cancelled(ended))


@router.post("/verify", response_model=Verification, responses=_UNFINISHED)
async def verify(
    context: Context, asked: Annotated[Verify | None, Body()] = None, timeout: Timeout = _VERIFY_SECONDS
) -> Json:
    """Have a worker compare the tables with the journal. The `report` lists the first 1,000 differences.

    If the worker has not finished within `timeout`, the answer is 202 with `progress`. Poll `GET /api/verify/{id}`.
    """
    asked = asked or Verify()
    context.service.registry.writers([asked.projector] if asked.projector else [])
    key_of(asked.user_id, asked.ordering_key)
    work = Work("projections.verify", MAINTENANCE_QUEUE, asked.model_dump(exclude_none=True))
    return await verify_outcome(context, UUID(await context.command(remote_commands.submit, work)), timeout)


@router.get("/verify/{id}", response_model=Verification, responses=_UNFINISHED)
async def verify_outcome(
    context: Context,
    task: Annotated[UUID, Path(alias="id", description="The `id` from `POST /api/verify`.")],
    timeout: Timeout = 0,
) -> Json:
    """Show the progress or the report of a verification. Reports are kept for a day."""
    report = await context.results.in_steps(remote_commands.polls(str(task), timeout))
    if isinstance(report, Problem):
        raise report
    if report is not remote_commands.UNFINISHED:
        return Json(Verification(task, True, report, None))
    return Json(Verification(task, False, None, await context.read(bootstrap.broker().progress_of, str(task))), 202)
