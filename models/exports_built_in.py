"""The exports that every installation has: the journal's events, and four read models."""

from typing import Any

from msgspec import Raw

from models.event import Event
from models.exports import Export, Field
from models.parsing import decoder_of
from models.projectors.catalog import ItemMapping
from models.projectors.progress import ItemProgress
from models.projectors.sessions import LearningSession
from models.projectors.stats import DailyStats


def _envelope(row: dict[str, Any]) -> dict[str, Any]:
    event = decoder_of(Event)(row["data"])
    return {
        "occurred_at": event.occurred_at,
        "aggregate_id": event.aggregate_id,
        "aggregate_version": event.aggregate_version,
        "data": Raw(row["data"]),
    }


EVENTS = Export(
    "journal",
    "events",
    [
        Field("event_id", "STRING", "REQUIRED"),
        Field("event_type"),
        Field("user_id"),
        Field("occurred_at", "TIMESTAMP"),
        Field("received_at", "TIMESTAMP"),
        Field("position", "INT64"),
        Field("aggregate_id"),
        Field("aggregate_version", "INT64"),
        Field("data", "JSON"),
    ],
    key=["event_id"],
    cluster_by=["user_id", "event_type"],
    payload=_envelope,
)
EXPORTS = (
    EVENTS,
    Export.of(ItemProgress, "item_progress", omit=["timed_reviews", "total_response_time_ms", "schedule_stamp"]),
    Export.of(DailyStats, "daily_stats"),
    Export.of(LearningSession, "learning_sessions", omit=["start_stamp", "completion_stamp"]),
    Export.of(ItemMapping, "item_mapping", omit=["stamp"]),
)
