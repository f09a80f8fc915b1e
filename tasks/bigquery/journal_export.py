"""The export of the journal's events. A queued event has no payload: the flush reads it from the journal."""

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

ANALYTICS = "analytics"  # The projector that queues the events.

_QUEUE = """
    INSERT INTO projection_engine.bq_sync_queue (table_name, record_id, operation, user_id, stamp)
    SELECT 'journal', event_id, 'INSERT', user_id, (SELECT projection_engine.bq_stamp())
    FROM unnest(%s::text[], %s::text[]) queued (event_id, user_id)
"""
_IS_ON = "SELECT enabled FROM projection_engine.bq_tables WHERE table_name = 'journal'"
_QUEUE_DELETES = """
    INSERT INTO projection_engine.bq_sync_queue (table_name, record_id, operation, user_id, payload, stamp)
    SELECT 'journal', event_id, 'DELETE', user_id, row_to_json(queued)::text, (SELECT projection_engine.bq_stamp())
    FROM unnest(%s::text[], %s::text[]) queued (event_id, user_id)
"""


def _with_envelope(row: dict[str, Any]) -> dict[str, Any]:
    event = decode_envelope(row["data"])
    envelope = {name: getattr(event, name) for name in ("occurred_at", "aggregate_id", "aggregate_version")}
    return envelope | {"data": msgspec.Raw(row["data"])}


class _EventsExport(Export):
    def view_query(self, dataset: str) -> str:
        """BigQuery applies a filter before a window function only if the window partitions by that column.

        An event's copies have one user, or the others are deleted, so adding `user_id` to the window changes no result.
        """
        return Export(self.source, self.table, self.fields, key=["user_id", *self.key]).view_query(dataset)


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
    ],
    key=["event_id"],
    cluster_by=["user_id", "event_type"],
    payload=_with_envelope,
)


def queue_entries(tx: Transaction, entries: Sequence[Entry]) -> None:
    """A correction sends its target again, since a flush sends each event as it is corrected at that time."""
    targets = corrections.targets_of(tx, [entry.position for entry in entries if entry.refolds])
    queue(tx, lookup.identities(tx, [*(entry.position for entry in entries), *targets]))


def queue_rewritten(tx: Transaction, before: Mapping[int, tuple[str, str]], on_here: bool) -> None:
    """`events_latest` ranks an event's copies within each user, so a copy under its former user needs a delete."""
    if not (on_here or tx.value(_IS_ON)):
        return
    queue(tx, now := list(lookup.identities(tx, [*before, *corrections.targets_of(tx, before)])))
    kept = {(one.event_id, user_of(one.ordering_key)) for one in now}
    if left := {(event_id, user_of(key)) for event_id, key in before.values()} - kept:
        tx.run(_QUEUE_DELETES, arrays.columns(left))


def queue(tx: Transaction, events: Iterable[lookup.Identity]) -> None:
    if queued := [(one.event_id, user_of(one.ordering_key)) for one in events]:
        tx.run(_QUEUE, arrays.columns(queued))


def payloads(tx: Statements, event_ids: Sequence[str]) -> dict[str, tuple[str, str | None]]:
    """The operation and payload of as many of the events as fit in one page. One that was erased has no payload."""
    pages = lookup.pages_of_ids(tx, event_ids)
    found: dict[str, tuple[str, str | None]] = dict.fromkeys(set(event_ids).difference(*pages[1:]), ("INSERT", None))
    stored = list(lookup.with_ids(tx, pages[0])) if pages else []
    effect = corrections.of_events(tx, [one.position for one in stored])
    for one in stored:
        sent = effect[one.position].replacement if one.position in effect else one
        row = one._asdict() | {"user_id": user_of(one.ordering_key), "text": None}
        row |= {"event_type": sent.event_type, "data": sent.text} if sent else {}
        found[one.event_id] = "INSERT" if sent else "DELETE", msgspec.json.encode(row).decode()
    return found
