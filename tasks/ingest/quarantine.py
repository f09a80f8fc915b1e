"""Keeping the messages that do not enter the journal. Each is kept once, however often it is sent."""

from collections.abc import Sequence
from hashlib import sha256

from models.documents import users_named
from models.message import Message, Rejection
from models.parsing import Parsed
from tasks import arrays
from tasks.database import Transaction
from tasks.journal_rows import attributes_text

_KEEP_REJECTED = """
    INSERT INTO projection_engine.rejected (digest, data, attributes, user_ids, reason)
    SELECT decode(digest, 'hex'), decode(data, 'hex'), attributes, user_ids::text[], reason
    FROM unnest(%s::text[], %s::text[], %s::text[], %s::text[], %s::text[])
        sent (digest, data, attributes, user_ids, reason)
    ON CONFLICT (digest) DO UPDATE SET reason = excluded.reason WHERE rejected.reason <> excluded.reason
"""
_KEEP_CONFLICTS = """
    INSERT INTO projection_engine.dead_letters
        (digest, data, attributes, ordering_key, event_id, event_type, error, attempts, state)
    SELECT decode(digest, 'hex'), decode(data, 'hex'), attributes, ordering_key, event_id, event_type, error, 1, 'dead'
    FROM unnest(%s::text[], %s::text[], %s::text[], %s::text[], %s::text[], %s::text[], %s::text[])
        sent (digest, data, attributes, ordering_key, event_id, event_type, error)
    ON CONFLICT (digest) DO NOTHING
"""


def _kept(message: Message) -> tuple[str, str, str | None]:
    event_type = ascii((message.attributes or {}).get("event_type"))
    return (
        sha256(event_type.encode() + message.data).hexdigest(),
        message.data.hex(),
        attributes_text(message.attributes),
    )


def _insert(tx: Transaction, sql: str, rows: Sequence[tuple[str | None, ...]]) -> None:
    if rows:
        distinct = {row[0]: row for row in rows}.values()
        tx.run(sql, [arrays.array(column) for column in zip(*distinct, strict=True)])


def keep_rejected(tx: Transaction, rejections: Sequence[Rejection]) -> None:
    rows = [(*_kept(one.message), arrays.array(users_named(one.message.data)), one.reason) for one in rejections]
    _insert(tx, _KEEP_REJECTED, rows)


def keep_conflicts(tx: Transaction, conflicts: Sequence[Parsed]) -> list[Rejection]:
    rejections = [Rejection(parsed.message, _reason(parsed.event.event_id)) for parsed in conflicts]
    rows = [
        (*_kept(one.message), one.ordering_key, one.event.event_id, one.event_type, f"Conflict: {rejection.reason}")
        for one, rejection in zip(conflicts, rejections, strict=True)
    ]
    _insert(tx, _KEEP_CONFLICTS, rows)
    return rejections


def _reason(event_id: str) -> str:
    return f"event_id {event_id!a} conflicts with an earlier event that has other content; this one is a dead letter"
