"""The quarantine: rejected messages and conflicts, which do not enter the journal. Each is kept only once."""

from collections.abc import Sequence
from hashlib import sha256

from models.events.message import Message, Rejection
from models.events.parsed import Parsed
from tasks.db import arrays
from tasks.db.database import Transaction
from tasks.journal.writing import attributes_text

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


def digest(message: Message) -> bytes:
    """Attributes count, because they can hold the envelope. Digests are stored, so this can never change."""
    others = dict(message.attributes or {})
    event_type = ascii(others.pop("event_type", None))
    return sha256(f"{event_type}{attributes_text(others) or ''}".encode() + message.data).digest()


def _kept(message: Message) -> tuple[str, str, str | None]:
    return digest(message).hex(), message.data.hex(), attributes_text(message.attributes)


def _insert(tx: Transaction, sql: str, rows: Sequence[tuple[str | None, ...]]) -> None:
    if rows:
        distinct = {row[0]: row for row in rows}.values()
        tx.run(sql, arrays.columns(distinct))


def keep_rejected(tx: Transaction, rejections: Sequence[Rejection]) -> None:
    rows = [(*_kept(one.message), arrays.array(one.user_ids), one.reason) for one in rejections]
    _insert(tx, _KEEP_REJECTED, rows)


def keep_conflicts(tx: Transaction, conflicts: Sequence[Parsed]) -> list[Rejection]:
    rejections = list(map(conflict, conflicts))
    rows = [
        (*_kept(one.message), one.named_key, one.event.event_id, one.event_type, f"Conflict: {rejection.reason}")
        for one, rejection in zip(conflicts, rejections, strict=True)
    ]
    _insert(tx, _KEEP_CONFLICTS, rows)
    return rejections


def conflict(parsed: Parsed) -> Rejection:
    cause = "conflicts with an earlier event that has other content"
    return parsed.rejected(f"event_id {parsed.event.event_id!r} {cause}; this one is a dead letter")
