"""Health and metrics."""

from contextlib import suppress
from dataclasses import fields
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import Field, create_model

from tasks.bigquery.extension import BigQueryHealth
from tasks.derived.status import DerivedStatus
from tasks.monitoring.health import Health, answer
from tasks.monitoring.metrics import exposition
from tasks.reactions.status import ReactionStatus
from tasks.runtime.settings import EngineSettings
from workers.http import tokens
from workers.http.access import needs
from workers.http.context import Context, ServerContext
from workers.http.guard import bearer_of
from workers.http.live_projectors import LiveStatus
from workers.http.responses import Json

# For the schema: the engine's fields, and those that the extensions add.
_FIELDS = {field.name: (field.type, ...) for field in fields(Health) if field.name != "extensions"}
_ADDED = {
    "subscription_connected": (bool | None, Field(description="Whether a bridge pulls from every subscription.")),
    "bigquery": (BigQueryHealth | None, Field(description="The state of the sync to BigQuery.")),
    "derived": (dict[str, DerivedStatus] | None, Field(description="Each derived table's state, by name.")),
    "reactions": (dict[str, ReactionStatus] | None, Field(description="Each reaction's state, by name.")),
}
Answer = create_model("Health", **(_FIELDS | _ADDED))  # type: ignore[call-overload]
Status = create_model(
    "Status",
    __base__=Answer,
    live=(dict[str, LiveStatus], ...),
    quotas=(dict[str, dict[str, int]], ...),
    flower_url=(str | None, ...),
)
Alive = create_model("Alive", status=(str, ...))

open_router = APIRouter(tags=["Health"])
router = APIRouter(tags=["Health"], dependencies=needs("operate"))


def _is_operator(settings: EngineSettings, request: Request) -> bool:
    """A bad token counts as no token, so that an expired token does not break a probe."""
    with suppress(tokens.BadToken):
        access = tokens.access_of(settings, bearer_of(request.headers), {})  # A group's token never has `operate`.
        return tokens.are_required(settings) and "operate" in access.scopes
    return False


async def _answer(context: ServerContext, *, for_operator: bool) -> dict[str, Any]:
    reading = await context.readings.within(context.service.timing.health_answer)
    return answer(context.service, reading, for_operator=for_operator)


@open_router.head("/health", include_in_schema=False)
@open_router.get("/health", response_model=Answer, responses={503: {"model": Answer, "description": "Unhealthy."}})
async def health(context: Context, request: Request) -> Json:
    """Show the service's health and the reasons, within 2 s even if a dependency hangs. The status is 503 if unhealthy.

    Errors, ids and other text from outside the service are shown only to a token with the scope `operate`.
    """
    found = await _answer(context, for_operator=_is_operator(context.service.settings, request))
    return Json(found, 503 if found["status"] == "unhealthy" else 200)


@open_router.head("/livez", include_in_schema=False)
@open_router.get("/livez", response_model=Alive)
async def liveness() -> Json:
    """Answer 200 as long as this process runs. Use it as the liveness probe, because it depends on nothing else."""
    return Json({"status": "alive"})


@open_router.get("/metrics", response_class=PlainTextResponse)
async def metrics(context: Context) -> Response:
    """Show the whole service's metrics, in Prometheus' text format."""
    reading = await context.readings.within(context.service.timing.metrics_answer)
    return Response(exposition(context.service.registry, reading), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/status", response_model=Status)
async def status(context: Context) -> Json:
    """Show the body of `/health` with the status 200, plus this server's `live` projectors and use of its `quotas`."""
    found = await _answer(context, for_operator=True)
    of_server = {"live": context.feed.statuses(), "quotas": context.quotas.report()}
    return Json(found | of_server | {"flower_url": context.service.settings.flower_url})
