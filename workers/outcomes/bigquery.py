"""Flushes and repairs of the queue for BigQuery."""

from collections.abc import Mapping
from typing import Any

from models.quantities import counted, duration
from workers.outcomes import Outcome, Part


def of_flush(result: Mapping[str, Any]) -> Outcome:
    sent, left = result["flushedCount"], result["left"]
    is_clear = result["ok"] and result["drained"]
    return Outcome.of(
        Part("done" if sent or is_clear else "unchanged", f"{counted(sent, 'row')} sent", sent),
        *(Part("failed", "not all could be sent", cause=problem) for problem in result.get("problems", ())),
        None if is_clear else _unsent(result),
        Part.counting("warning", left["failed"], "row", "failed; see `projections bq status`"),
    )


def _unsent(result: Mapping[str, Any]) -> Part | None:
    in_flight, pending = result["left"]["syncing"], result["left"]["pending"]
    if result["oldestSeconds"] is None:
        return None
    if result["retryAt"]:
        attempt = f"is at {result['retryAt'][:19].replace('T', ' ')}Z"
    else:
        attempt = (
            "follows when the request in flight is answered or times out" if in_flight else "is the workers' next flush"
        )
    waiting = f"{counted(in_flight, 'row')} in flight and {pending:,} pending"
    oldest = f"the oldest has waited {duration(result['oldestSeconds'])}"
    return Part("pending", f"{waiting}; {oldest}, and the next attempt {attempt}", in_flight + pending)


def of_retry(rows: int, named: int = 0) -> Outcome:
    return Outcome.of(
        Part.counting("done", rows, "row", "queued again"),
        Part("failed", f"no failed row has {named - rows} of these ids", named - rows) if named > rows else None,
        otherwise="nothing was queued again: no row has failed",
    )


def of_clearing(rows: int, kept: int) -> Outcome:
    return Outcome.of(
        Part.counting("done", rows, "row", "cleared"),
        Part.counting("unchanged", kept, "row", "kept, which failed only in an outage; `--all` drops those too"),
        otherwise="nothing was cleared: no row has failed",
    )


def of_backfill(queued: Mapping[str, int]) -> Outcome:
    parts = (Part("done", f"{counted(rows, 'row')} of {table} queued", rows) for table, rows in queued.items())
    return Outcome.of(*parts, otherwise="no table needs a backfill")
