"""Health and metrics."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from tasks.health import Health, judge
from tasks.metrics import exposition
from workers.http.answers import Json
from workers.http.desk import AtDesk

_HEALTH_SECONDS = 1.6  # It must answer within 2.
_PATIENT_SECONDS = 4.5

open_router = APIRouter(tags=["Health"])
router = APIRouter(tags=["Health"])


@open_router.head("/health", include_in_schema=False)
@open_router.get("/health", response_model=Health, responses={503: {"model": Health, "description": "Unhealthy."}})
async def health(desk: AtDesk) -> Json:
    """The verdict and its reasons, within 2 s even when a service hangs. 503 if unhealthy."""
    found = judge(desk.service, await desk.readings.within(_HEALTH_SECONDS))
    return Json(found, 503 if found.status == "unhealthy" else 200)


@open_router.head("/livez", include_in_schema=False)
@open_router.get("/livez")
async def liveness() -> Json:
    """200 for as long as this process answers. Use it for restarts: it depends on nothing else."""
    return Json({"status": "alive"})


@open_router.get("/metrics", response_class=Response)
async def metrics(desk: AtDesk) -> Response:
    """The whole fleet's metrics, in Prometheus' text format."""
    reading = await desk.readings.within(_PATIENT_SECONDS)
    return Response(exposition(desk.service.registry, reading), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/status")
async def status(desk: AtDesk) -> Json:
    """What `/health` gives, always with 200, and under `live` the state of this server's live projectors."""
    found = judge(desk.service, await desk.readings.within(_HEALTH_SECONDS))
    return Json(vars(found) | {"live": {name: one.report() for name, one in desk.feed.projectors.items()}})
