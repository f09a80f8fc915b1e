"""The export of the journal's events. A queue entry names a position and a user, and the flush reads the journal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from models.events.codec import decode_envelope
from models.events.keys import user_of
from models.events.message import Entry
from models.projection.exports import Export, Field
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.journal import corrections, lookup
from tasks.journal.stored_text import JournalRow

ANALYTICS = "analytics"  # The projector that queues the events.
VIEW_KEY = ("user_id", "event_id", "origin")  # `events_latest` has one row for each of these.
IDENTIFYING = ("user_id", "event_id", "position", "origin")  # What a delete carries.

_QUEUE = """
    INSERT INTO projection_engine.bq_sync_queue (table_name, record_id, operation, user_id, position, stamp)
    SELECT 'journal', event_id, %s, user_id, position, (SELECT projection_engine.bq_stamp())
    FROM unnest(%s::text[], %s::text[], %s::bigint[]) queued (event_id, user_id, position)
"""
_IS_ON = "SELECT enabled FROM projection_engine.bq_tables WHERE table_name = 'journal'"
# A copy is superseded by a later copy with the same position; by a later copy with the same origin, since an event that
# is sent again after a restore gets another position; and by a delete without a position, from an older release whose
# ids were unique. Every window includes `user_id`, because BigQuery pushes a filter down only if all windows partition
# by its column.
_VIEW = f"""\
SELECT * EXCEPT (change_rank, last_of_position, last_of_id) FROM (
  SELECT *,
    ROW_NUMBER() OVER (PARTITION BY `{"`, `".join(VIEW_KEY)}` ORDER BY change_stamp DESC) AS change_rank,
    MAX(change_stamp) OVER (PARTITION BY `user_id`, `event_id`, `position`) AS last_of_position,
    MAX(CASE WHEN `position` IS NULL THEN change_stamp ELSE 0 END)
      OVER (PARTITION BY `user_id`, `event_id`) AS last_of_id
  FROM `{{}}.events`
) WHERE change_rank = 1 AND change_stamp = last_of_position AND change_stamp > last_of_id
  AND change_operation != 'DELETE'"""


def _with_envelope(row: dict[str, Any]) -> dict[str, Any]:
    event = decode_envelope(row.get("envelope") or row["data"])
    envelope = {name: getattr(event, name) for name in ("occurred_at", "aggregate_id", "aggregate_version")}
    return envelope | {"data": msgspec.Raw(row["data"])}


class _EventsExport(Export):
    def view_query(self, dataset: str) -> str:
        return _VIEW.format(dataset)


EVENTS = _EventsExport(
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
        Field("origin"),
    ],
    key=["event_id"],
    cluster_by=["user_id", "event_type"],
    payload=_with_envelope,
)


def earlier_views(dataset: str) -> list[str]:
    """The queries that older releases used for `events_latest`."""
    keys = (["event_id"], ["user_id", "event_id"])
    return [Export(EVENTS.source, EVENTS.table, EVENTS.fields, key=key).view_query(dataset) for key in keys]


def queue_entries(tx: Transaction, entries: Sequence[Entry]) -> None:
    """Queues new events. A correction also queues its targets again, so that they are sent as corrected."""
    targets = corrections.targets_of(tx, [entry.position for entry in entries if entry.refolds])
    queue(tx, lookup.identities(tx, [*(entry.position for entry in entries), *targets]))


def queue_rewritten(
    tx: Transaction, before: Mapping[int, tuple[str, str]], now: Sequence[lookup.Identity], on_here: bool
) -> None:
    """`events_latest` ranks an event's copies within each user, so a copy under its former user needs a delete."""
    if on_here or tx.value(_IS_ON):
        kept = {(one.position, user_of(one.ordering_key)) for one in now}
        former = ((event_id, user_of(key), position) for position, (event_id, key) in before.items())
        _queue(tx, [(event_id, user, at) for event_id, user, at in former if (at, user) not in kept], "DELETE")
        queue(tx, [*now, *lookup.identities(tx, set(corrections.targets_of(tx, before)) - before.keys())], "UPDATE")


def queue(tx: Statements, events: Iterable[lookup.Identity | JournalRow], operation: str = "INSERT") -> None:
    _queue(tx, [(one.event_id, user_of(one.ordering_key), one.position) for one in events], operation)


def _queue(tx: Statements, queued: Sequence[tuple[str, str | None, int]], operation: str) -> None:
    if queued:
        tx.run(_QUEUE, [operation, *arrays.columns(queued)])
