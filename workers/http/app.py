"""The routes put together, and what runs beside them."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Security
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from tasks.service import Service
from workers.http.answers import REFUSED, Json, Refusal, refuse
from workers.http.desk import Desk
from workers.http.guard import Guard
from workers.http.inputs import only_declared_parameters, only_utf8
from workers.http.routes import bigquery, dead_letters, events, learners, live, probes, projectors

log = logging.getLogger(__name__)

STATIC = Path(__file__).parent / "static"
_REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Refusal, "description": "Refused; `detail` says why."},
    503: {"model": Refusal, "description": "PostgreSQL or Redis is away; asking again is safe."},
}


def create_app(service: Service, position: int | None) -> ASGIApp:
    """Live projectors see the events after `position`."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.desk = Desk(service)
        feed = app.state.desk.feed
        async with asyncio.TaskGroup() as group:
            loops = [feed.listen(), feed.serve(), *(one.run(position) for one in feed.projectors.values())]
            running = [group.create_task(_vital(loop)) for loop in loops]
            yield
            for task in running:
                task.cancel()

    app = FastAPI(
        title="Progress projection service",
        version=version("progress-projection-service"),
        docs_url=None,  # FastAPI's own pages load their scripts from other hosts.
        redoc_url=None,
        redirect_slashes=False,
        default_response_class=Json,
        exception_handlers=dict.fromkeys(REFUSED, refuse),
        generate_unique_id_function=lambda route: route.name,
        lifespan=lifespan,
    )
    app.include_router(probes.open_router)
    app.include_router(_api())
    app.get("/", include_in_schema=False)(lambda: FileResponse(STATIC / "index.html"))
    app.get("/docs", include_in_schema=False)(lambda: FileResponse(STATIC / "reference.html"))
    app.mount("/static", StaticFiles(directory=STATIC))
    return Guard(app, service.settings)


async def _vital(loop: Awaitable[None]) -> None:
    """A server whose streams have died would still look alive, so it stops and is started again."""
    try:
        await loop
    except Exception:
        log.exception("the server stops, because /api/live cannot go on")
        signal.raise_signal(signal.SIGTERM)


def _api() -> APIRouter:
    bearer = HTTPBearer(auto_error=False, description="API_TOKEN")  # For the schema; `Guard` does the checking.
    checks = [Security(bearer), Depends(only_utf8), Depends(only_declared_parameters)]
    api = APIRouter(prefix="/api", dependencies=checks, responses=_REFUSALS)
    for module in (probes, events, learners, live, dead_letters, projectors, bigquery):
        api.include_router(module.router)
    return api
