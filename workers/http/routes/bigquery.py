"""The sync to BigQuery."""

from typing import Annotated

from fastapi import APIRouter, Body, HTTPException, Query, Request
from pydantic import Field

from tasks.bigquery import operations
from workers.http.answers import Json
from workers.http.desk import AtDesk
from workers.http.inputs import Limit, Listed, Strict

_FLUSH_SECONDS = 20

router = APIRouter(prefix="/bq-sync", tags=["BigQuery"])


class Rows(Strict):
    ids: list[Listed] | None = Field(None, description="Default: every failed row.", examples=[[1]])


@router.get("/status")
async def sync_status(desk: AtDesk) -> Json:
    """The queue's counts, in all and by table, with the last success and the last error."""
    return Json(await desk.read(operations.status, desk.service))


@router.post("/retry")
async def retry_rows(desk: AtDesk, rows: Annotated[Rows | None, Body()] = None) -> Json:
    """Make failed rows pending again."""
    return Json(await desk.command(operations.retry, desk.service, rows.ids if rows else None))


@router.post("/flush")
async def flush(desk: AtDesk) -> Json:
    """Send what is queued now, for about 20 s at most."""
    return Json(await desk.command(operations.flush, desk.service, _FLUSH_SECONDS))


@router.get("/failed")
async def list_failed_rows(desk: AtDesk, limit: Limit = 100) -> Json:
    """Failed rows, with their ids and errors."""
    found = await desk.read(operations.failed_rows, desk.service, limit + 1)
    return Json({"items": found[:limit], "more": len(found) > limit})


@router.delete("/failed")
async def clear_failed_rows(
    request: Request,
    desk: AtDesk,
    everything: Annotated[bool, Query(alias="all", description="Also those that only an outage failed.")] = False,
) -> Json:
    """Drop the rows that BigQuery found invalid."""
    if (await request.body()).strip() not in (b"", b"{}"):
        raise HTTPException(422, "this takes no body: it drops every invalid row, and cannot choose among them")
    return Json(await desk.command(operations.clear_failed, desk.service, everything))
