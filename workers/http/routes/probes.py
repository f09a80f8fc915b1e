"""Health and metrics."""

from dataclasses import fields
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import create_model

from tasks.bigquery.extension import BigQueryHealth
from tasks.monitoring.health import Health, judge
from tasks.monitoring.metrics import exposition
from tasks.reactions.status import ReactionStatus
from workers.http.access import needs
from workers.http.context import Context
from workers.http.live_projectors import LiveStatus
from workers.http.responses import Json

# For the schema: the engine's fields, and those that the extensions add.
_FIELDS = {field.name: (field.type, ...) for field in fields(Health) if field.name != "extensions"}
_ADDED = {
    "subscription_connected": (bool | None, ...),
    "bigquery": (BigQueryHealth | None, ...),
    "reactions": (dict[str, ReactionStatus] | None, ...),
}
Answer = create_model("Health", **(_FIELDS | _ADDED))  # type: ignore[call-overload]
Status = create_model("Status", __base__=Answer, live=(dict[str, LiveStatus], ...), flower_url=(str | None, ...))
Alive = create_model("Alive", status=(str, ...))

open_router = APIRouter(tags=["Health"])
router = APIRouter(tags=["Health"], dependencies=needs("operate"))


def _flat(found: Health) -> dict[str, Any]:
    return {name: value for name, value in vars(found).items() if name != "extensions"} | found.extensions


@open_router.head("/health", include_in_schema=False)
@open_router.get("/health", response_model=Answer, responses={503: {"model": Answer, "description": "Unhealthy."}})
async def health(context: Context) -> Json:
    """The verdict and its reasons, within 2 s even when a service hangs. 503 if unhealthy."""
    found = judge(context.service, await context.readings.within(context.service.timing.health_answer))
    return Json(_flat(found), 503 if found.status == "unhealthy" else 200)


@open_router.head("/livez", include_in_schema=False)
@open_router.get("/livez", response_model=Alive)
async def liveness() -> Json:
    """200 for as long as this process answers. Use it for restarts: it depends on nothing else."""
    return Json({"status": "alive"})


@open_router.get("/metrics", response_class=PlainTextResponse)
async def metrics(context: Context) -> Response:
    """The whole fleet's metrics, in Prometheus' text format."""
    reading = await context.readings.within(context.service.timing.metrics_answer)
    return Response(exposition(context.service.registry, reading), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/status", response_model=Status)
async def status(context: Context) -> Json:
    """What `/health` gives, always with 200, and under `live` the state of this server's live projectors."""
    found = judge(context.service, await context.readings.within(context.service.timing.health_answer))
    live = {name: one.report() for name, one in context.feed.projectors.items()}
    return Json(_flat(found) | {"live": live, "flower_url": context.service.settings.flower_url})
