"""The FastAPI application: its routes, and the background tasks behind /api/live."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Router
from starlette.types import ASGIApp

from tasks.runtime.service import Service
from workers.http.context import ServerContext
from workers.http.guard import Guard
from workers.http.responses import REFUSED, Json, Refusal, refuse
from workers.http.routes import (
    access,
    bigquery,
    dead_letters,
    events,
    groups,
    history,
    journal,
    layout,
    learners,
    live,
    notices,
    probes,
    projectors,
    push,
    reactions,
    rejected,
    schema,
    sync,
    tables,
    users,
)

log = logging.getLogger(__name__)

STATIC = Path(__file__).parent / "static"
_REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Refusal, "description": "The request was refused, and `detail` says why."},
    503: {"model": Refusal, "description": "PostgreSQL or Redis is unavailable; it is safe to retry."},
}


def create_app(service: Service, position: int | None) -> ASGIApp:
    """Build the server's ASGI application. Its live projectors start after `position`."""

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[dict[str, ServerContext]]:
        context = ServerContext(service)
        async with asyncio.TaskGroup() as group:
            loops = [one.serve() for one in context.feeds] + [one.signals.listen() for one in context.feeds]
            loops.append(context.advanced.listen())
            loops += (one.run(position) for one in context.feed.projectors.values())
            running = [group.create_task(_stop_server_on_failure(loop)) for loop in loops]
            yield {"context": context}
            for task in running:
                task.cancel()

    app = Router(default=_routes(), lifespan=lifespan, redirect_slashes=False)
    compressing = GZipMiddleware(app, minimum_size=1000, compresslevel=4)  # This does not compress streams.
    guarded, origins = Guard(compressing, service), service.settings.cors_origins
    if not origins:
        return guarded
    return CORSMiddleware(guarded, origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=["Retry-After"])


def generic_schema() -> dict[str, Any]:
    """The OpenAPI document without an application's own tables and event types."""
    return _routes().openapi()


@cache
def _routes() -> FastAPI:
    """Cached, because the routes take half a second to build and do not depend on the service."""
    app = FastAPI(
        title="Progress projection service",
        version=version("progress-projection-service"),
        description=schema.WITHOUT_A_TOKEN,
        openapi_url=None,
        docs_url=None,  # FastAPI's own pages load their scripts from other hosts.
        redoc_url=None,
        redirect_slashes=False,
        default_response_class=Json,
        exception_handlers=dict.fromkeys(REFUSED, refuse),
        generate_unique_id_function=lambda route: route.name,
    )
    app.include_router(probes.open_router)
    app.include_router(push.router)
    app.include_router(schema.router)
    app.include_router(_api())
    app.get("/", include_in_schema=False)(lambda: FileResponse(STATIC / "index.html"))
    app.get("/docs", include_in_schema=False)(lambda: FileResponse(STATIC / "reference.html"))
    app.mount("/static", StaticFiles(directory=STATIC))
    app.openapi()["components"]["schemas"]["Event"] = events.EVENT
    return app


async def _stop_server_on_failure(loop: Awaitable[None]) -> None:
    """A server whose streams have died would still look alive, so exit and let the supervisor restart it."""
    try:
        await loop
    except Exception:
        log.exception("stopping the server, because a task behind /api/live has failed")
        signal.raise_signal(signal.SIGTERM)


def _api() -> APIRouter:
    api = APIRouter(prefix="/api", responses=_REFUSALS)
    for module in (
        events,
        journal,
        notices,
        learners,
        history,
        users,
        tables,
        layout,
        groups,
        sync,
        live,
        access,
        probes,
        dead_letters,
        rejected,
        projectors,
        reactions,
        bigquery,
    ):
        api.include_router(module.router)
    return api
