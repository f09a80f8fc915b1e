"""The quarantine: rejected messages and conflicts, which do not enter the journal. Each is kept only once."""

from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from datetime import datetime
from hashlib import sha256
from typing import Any

from models.events.keys import user_key, user_of
from models.events.message import Message, Rejection
from models.events.owners import literal_part
from models.events.parsed import Parsed, ParsedBatch
from models.events.parsing import NO_CLOCK, Parser
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.journal.kept_messages import KeptMessages
from tasks.journal.selection import MENTIONS, message_in, messages, sought
from tasks.journal.writing import attributes_text
from tasks.projection import dead_letters

# The start of the reason for a message that waits for a damaged segment. An index has this text, so it cannot change.
NEEDS_A_SEGMENT = "it needs events that cannot be read: "
# The reason for a message that waits for an erasure to end. An index has its start too.
HELD = "it is kept, and will be appended once its user's erasure for inactivity is complete"

KEPT = KeptMessages(
    "projection_engine.rejected", "NULL, NULL, ARRAY(SELECT 'user:' || unnest(user_ids)), rejected_at", ("reason",)
)

_AS_KEPT = ("id", "digest", "data", "attributes", "user_ids", "reason", "rejected_at")
_IS_HELD = "starts_with(reason, 'it is kept, and will be appended')"
_WAITS = f"starts_with(reason, '{NEEDS_A_SEGMENT}')"
# The sender of such a message will not repeat it, so it must stay until the service appends it.
ONLY_WAITS = f"({_IS_HELD} OR {_WAITS})"
# If the stored message differs, it was redacted, and the redelivery's reason could quote the redacted value.
_HAS_NEW_REASON = f"""rejected.reason <> excluded.reason AND (
    (rejected.data, rejected.attributes) IS NOT DISTINCT FROM (excluded.data, excluded.attributes)
    OR (SELECT {ONLY_WAITS} FROM (VALUES (excluded.reason)) sent (reason))
)"""
_KEEP_REJECTED = f"""
    INSERT INTO projection_engine.rejected (digest, data, attributes, user_ids, reason)
    SELECT decode(digest, 'hex'), decode(data, 'hex'), attributes, user_ids::text[], reason
    FROM unnest(%s::text[], %s::text[], %s::text[], %s::text[], %s::text[])
        sent (digest, data, attributes, user_ids, reason)
    ON CONFLICT (digest) DO UPDATE
    SET dismissed = false, reason = CASE WHEN {_HAS_NEW_REASON} THEN excluded.reason ELSE rejected.reason END
    WHERE rejected.dismissed OR {_HAS_NEW_REASON}
"""
# `user_ids` may be incomplete: an older release may have stored the message, or its type was not declared yet.
_DOUBTFUL = f"SELECT id, data, attributes FROM projection_engine.rejected WHERE (user_ids = '{{}}' OR {MENTIONS})"
_NAMES_ONE = "EXISTS (SELECT FROM unnest(user_ids) named WHERE named = ANY(%(users)s::text[]))"
_RECENT = f"""
    SELECT data, attributes, user_ids FROM projection_engine.rejected WHERE rejected_at >= %(since)s AND {_NAMES_ONE}
"""
_HELD = f"""
    SELECT id, data, attributes, user_ids FROM projection_engine.rejected
    WHERE {_IS_HELD} AND (%(users)s IS NULL OR {_NAMES_ONE})
"""
HELD_SINCE = f"SELECT rejected_at FROM projection_engine.rejected WHERE {_IS_HELD} ORDER BY id"
_HOLDS = "SELECT EXISTS (SELECT FROM projection_engine.rejected WHERE %s = ANY(user_ids))"
_FORGET_REJECTED = f"""
    DELETE FROM projection_engine.rejected
    WHERE ({_NAMES_ONE} OR id = ANY(%(ids)s::bigint[]) OR ordering_key = ANY(%(keys)s::text[]))
        AND NOT ({_IS_HELD} AND NOT user_ids && %(banned)s::text[])
"""
_AWAITED = f"SELECT DISTINCT reason FROM projection_engine.rejected WHERE {_WAITS}"
_PRUNE = f"""
    DELETE FROM projection_engine.rejected WHERE rejected_at < now() - %s * interval '1 day' AND NOT {ONLY_WAITS}
"""


def digest(message: Message) -> bytes:
    """Identifies a message, with its attributes, which can hold the envelope. Digests are stored: never change this."""
    others = dict(message.attributes or {})
    event_type = ascii(others.pop("event_type", None))
    return sha256(f"{event_type}{attributes_text(others) or ''}".encode() + message.data).digest()


def _kept(message: Message) -> tuple[str, str, str | None]:
    return digest(message).hex(), message.data.hex(), attributes_text(message.attributes)


def keep_rejected(tx: Transaction, rejections: Sequence[Rejection]) -> None:
    """Store the rejected messages. If a message was rejected for several reasons, HELD takes precedence."""
    ordered = sorted(rejections, key=lambda one: one.reason == HELD)
    if rows := [(*_kept(one.message), arrays.array(one.user_ids), one.reason) for one in ordered]:
        tx.run(_KEEP_REJECTED, arrays.columns({row[0]: row for row in rows}.values()))


def keep_conflicts(tx: Transaction, conflicts: Sequence[Parsed]) -> list[Rejection]:
    rejections = list(map(conflict, conflicts))
    rows = [
        (*_kept(one.message), one.named_key, one.event.event_id, one.event_type, f"Conflict: {rejection.reason}")
        for one, rejection in zip(conflicts, rejections, strict=True)
    ]
    dead_letters.add_conflicts(tx, {row[0]: row for row in rows}.values())
    return rejections


def conflict(parsed: Parsed) -> Rejection:
    cause = "conflicts with an earlier event that has other content"
    return parsed.rejected(f"event_id {parsed.event.event_id!r} {cause}; this one is a dead letter")


def rejected_of(tx: Statements, user_ids: list[str | None]) -> list[dict[str, Any]]:
    """The users' rejected messages, without the columns derived from them, which may name someone else."""
    found = KEPT.records(tx, "user_ids && %s::text[]", user_ids)
    return [{name: one[name] for name in _AS_KEPT} for one in found]


def recent(tx: Statements, keys: Collection[str], since: datetime) -> Iterator[tuple[Message, list[str]]]:
    """These users' rejected messages and conflicts since then, each with its users' keys."""
    for data, attributes, users in tx.rows(_RECENT, {"users": arrays.array(map(user_of, keys)), "since": since}):
        yield message_in(data, attributes), list(map(user_key, users))
    for data, attributes, key in dead_letters.recent_conflicts(tx, keys, since):
        yield message_in(data, attributes), [key]


def held(tx: Statements, user_ids: list[str] | None = None) -> list[tuple[int, bytes, list[str]]]:
    """The id, digest and users of each held message. After a redaction, this digest differs from the stored one."""
    found = tx.rows(_HELD, {"users": user_ids and arrays.array(user_ids)})
    return [(number, digest(message_in(data, attributes)), users) for number, data, attributes, users in found]


def holds(tx: Statements, key: str) -> bool:
    """Whether this key has a rejected message or a dead letter."""
    return bool(tx.value(_HOLDS, [user_of(key)])) or dead_letters.any_of(tx, key)


def awaited_segments(tx: Statements) -> list[str]:
    """The errors of the damaged segments that rejected messages wait for."""
    return [reason.removeprefix(NEEDS_A_SEGMENT) for reason in tx.values(_AWAITED)]


def prune(tx: Statements, days: float) -> None:
    """Delete old messages, except those that wait for a damaged segment or an erasure."""
    tx.run(_PRUNE, [days])


def forget_rejected(tx: Statements, parser: Parser, users: Set[str], inactive: Set[str]) -> int:
    """Delete the messages that name any of the users when parsed today, except held messages of `inactive` users."""
    named = [
        number
        for number, batch in _read_again(parser, messages(tx, _DOUBTFUL, {"texts": sought(map(literal_part, users))}))
        if any(users & set(one.user_ids) for one in [*batch.invalid, *(one.rejected("") for one in batch.valid)])
        or users & set(_owners(parser, batch))
    ]
    asked = {"users": arrays.array(users), "ids": arrays.array(named), "banned": arrays.array(users - inactive)}
    return int(tx.run(_FORGET_REJECTED, asked | {"keys": arrays.array(map(user_key, users))}).rowcount)


def forget_stray_conflicts(tx: Statements, parser: Parser, users: Set[str]) -> int:
    """Delete the users' conflicts that are under another key, as after an unmerge. Returns their number."""
    found = _read_again(parser, dead_letters.doubtful_conflicts(tx, sought(map(literal_part, users))))
    return dead_letters.delete(tx, [number for number, batch in found if users & set(_owners(parser, batch))])


def _owners(parser: Parser, batch: ParsedBatch) -> list[str | None]:
    return [parser.stray_user(one) or user_of(one.ordering_key) for one in batch.valid]


def _read_again(parser: Parser, pages: Iterable[list[Message]]) -> Iterator[tuple[int, ParsedBatch]]:
    return ((one.index, parser.parse_all([one], NO_CLOCK)) for page in pages for one in page)
