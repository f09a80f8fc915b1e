"""The sync to BigQuery."""

from dataclasses import dataclass
from datetime import datetime
from time import monotonic
from typing import Annotated

from anyio import move_on_after
from fastapi import APIRouter, Body, HTTPException, Query, Request
from pydantic import Field

from tasks.bigquery import operations
from workers.http.access import needs
from workers.http.context import Context
from workers.http.inputs import MAX_PAGE, BodySerial, Limit, Name, Offset, Strict, Timeout
from workers.http.outcomes import reported, with_outcome
from workers.http.pages import page
from workers.http.responses import Json
from workers.outcomes import bigquery as outcomes

_FLUSH_SECONDS = 20

router = APIRouter(prefix="/bq-sync", tags=["BigQuery"], dependencies=needs("operate"))


class Tables(Strict):
    tables: list[Name] = Field(
        [], min_length=1, max_length=MAX_PAGE, description="Names in PostgreSQL. Default: all but `journal`."
    )


class Rows(Strict):
    ids: list[BodySerial] | None = Field(None, description="Ids of failed rows. Default: all.", examples=[[1]])


@dataclass
class QueueStats:
    pending: int
    syncing: int
    completed: int
    failed: int


@dataclass
class TableStats:
    pending: int
    synced: int
    failed: int
    problem: str | None
    retryAt: datetime | None
    needsBackfill: bool


@dataclass
class WaitingErasures:
    pending: int
    problem: str | None


@dataclass
class SyncStatus:
    enabled: bool
    queueStats: QueueStats
    lastSyncAt: datetime | None
    lastErrorAt: datetime | None
    lastError: str | None
    tableStats: dict[str, TableStats]
    overdueCount: int
    oldestPendingSeconds: float | None
    erasures: WaitingErasures
    redactions: list[str]


@dataclass
class FailedRow:
    id: int
    table: str
    recordId: str
    invalid: bool
    error: str | None


@dataclass
class FailedRows:
    items: list[FailedRow]
    more: bool
    next_offset: int | None


@dataclass
class Flushed:
    ok: bool
    flushedCount: int
    left: QueueStats
    drained: bool  # No row that was queued before the flush is still pending or in flight.
    oldestSeconds: float | None  # The age of the oldest such row.
    retryAt: datetime | None  # When the earliest backoff ends.
    problems: list[str] | None = None  # Given only if `ok` is false.


@dataclass
class Backfilled:
    queued: dict[str, int]


@dataclass
class RetriedRows:
    ok: bool
    retriedCount: int


@dataclass
class Cleared:
    ok: bool
    clearedCount: int
    keptCount: int


@router.get("/status", response_model=SyncStatus)
async def sync_status(context: Context) -> Json:
    """Show the queue's counts, in total and by table, with the last success and the last error."""
    return Json(await context.read(operations.status, context.service))


@router.post("/retry", response_model=with_outcome(RetriedRows))
async def retry_rows(context: Context, rows: Annotated[Rows | None, Body()] = None) -> Json:
    """Queue failed rows again. Without a body, this retries every failed row."""
    result = await context.command(operations.retry, context.service, ids := rows.ids if rows else None)
    return reported(result, outcomes.of_retry(result["retriedCount"], len(set(ids or ()))))


@router.post("/flush", response_model=with_outcome(Flushed))
async def flush(context: Context, timeout: Timeout = _FLUSH_SECONDS + 5) -> Json:
    """Send the queued rows now, for about 20 s at most. The answer comes within `timeout`, even if BigQuery hangs.

    If sending failed, `ok` is false and `problems` says why. `left` counts the queue afterwards, and `drained` says
    whether every row that was queued before the request has left the queue.
    """
    sent, began, result = list[int](), monotonic(), None
    with move_on_after(timeout):
        result = await context.command(operations.flush, context.service, min(_FLUSH_SECONDS, timeout / 2), sent.append)
    if result is None:
        silence = f"BigQuery has not answered within {timeout:g} s, and the flush goes on"
        result = await context.read(operations.after_flush, context.service, sum(sent), began, silence)
    return reported(result, outcomes.of_flush(result))


@router.post("/backfill", response_model=with_outcome(Backfilled))
async def backfill(context: Context, asked: Tables) -> Json:
    """Queue the present rows of these tables, or of all exported tables, as `projections bq backfill` does."""
    queued = await context.command(operations.backfill, context.service, asked.tables)
    return reported(Backfilled(queued), outcomes.of_backfill(queued))


@router.get("/failed", response_model=FailedRows)
async def list_failed_rows(context: Context, limit: Limit = 100, offset: Offset = 0) -> Json:
    """List failed rows, with their ids and errors."""
    found = await context.read(operations.failed_rows, context.service, limit + 1, offset)
    return Json(page(found, limit, offset) | {"more": len(found) > limit})


@router.delete("/failed", response_model=with_outcome(Cleared))
async def clear_failed_rows(
    request: Request,
    context: Context,
    everything: Annotated[bool, Query(alias="all", description="Also drop rows that failed in an outage.")] = False,
) -> Json:
    """Drop all failed rows that BigQuery found invalid."""
    if (await request.body()).strip() not in (b"", b"{}"):
        raise HTTPException(422, "this takes no body: it drops every invalid row, and cannot choose among them")
    result = await context.command(operations.clear_failed, context.service, everything)
    return reported(result, outcomes.of_clearing(result["clearedCount"], result["keptCount"]))
