"""Looking at rejected messages, offering them to the journal again, and dismissing them."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from functools import reduce
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from models.events.keys import user_of
from models.events.message import Message, Receipt
from models.events.parsed import ParsedBatch
from tasks.audit import actions
from tasks.db import arrays
from tasks.db.arguments import checked_serial
from tasks.db.database import Statements
from tasks.db.errors import NotFound
from tasks.ingest import intake, quarantine, resent, suspects
from tasks.journal.selection import FIRST, PAGE, Bytes, Paging, Selection, message_in, with_message
from tasks.runtime.service import Service

State = Literal["open", "resent", "dismissed"]  # Only open messages are counted.

_MOST_FOR_A_GAP = 5
_STATE = f"""CASE
    WHEN NOT (resent OR dismissed) OR {quarantine.ONLY_WAITS} THEN 'open' WHEN resent THEN 'resent' ELSE 'dismissed'
END"""
# An inline projector's refusal starts with its name.
_KIND = "CASE WHEN reason ~ '^[a-z0-9_]+ (refused it|could not check it)' THEN 'refused' ELSE 'invalid' END"
_SUMMARY = f"""
    id, {_KIND} AS kind, rejected_at, user_ids, reason, octet_length(data) AS bytes, {_STATE} AS state,
    {quarantine.ONLY_WAITS} AS waits, ordering_key, event_id
"""
_CHOSEN = f"""
    FROM projection_engine.rejected
    WHERE (%(ids)s IS NULL OR id = ANY(%(ids)s::bigint[])) AND id <= coalesce(%(to_id)s, id)
      AND (%(projector)s IS NULL OR starts_with(reason, %(projector)s || ' refused it')
           OR starts_with(reason, %(projector)s || ' could not check it'))
      AND (%(users)s::text[] IS NULL OR user_ids && %(users)s::text[] OR ordering_key = ANY(%(keys)s::text[]))
      AND (%(error)s IS NULL OR strpos(lower(reason), lower(%(error)s)) > 0)
      AND (%(kind)s IS NULL OR {_KIND} = %(kind)s)
      AND (%(state)s IS NULL OR {_STATE} = %(state)s)
"""
_NEXT = f"SELECT id, data, attributes, digest {_CHOSEN} AND id > %(after)s ORDER BY id LIMIT {PAGE}"
_ONE = f"SELECT {_SUMMARY}, data, attributes FROM projection_engine.rejected WHERE id = %s"
_DISMISS = f"""
    WITH chosen AS (SELECT id, {_STATE} = 'open' AS is_open, {quarantine.ONLY_WAITS} AS waits {_CHOSEN}), changed AS (
        UPDATE projection_engine.rejected SET dismissed = true
        WHERE id IN (SELECT id FROM chosen WHERE is_open) AND NOT {quarantine.ONLY_WAITS} RETURNING id
    )
    SELECT (SELECT count(*) FROM changed) AS dismissed, count(*) FILTER (WHERE NOT is_open) AS closed,
           count(*) FILTER (WHERE waits) AS waiting FROM chosen
"""
_WITH_VERSIONS = f"""
    SELECT ARRAY(
        SELECT id FROM projection_engine.rejected WHERE aggregate_id = name AND aggregate_version BETWEEN first AND last
        ORDER BY aggregate_version, id LIMIT {_MOST_FOR_A_GAP}
    ) FROM unnest(%s::text[], %s::int[], %s::int[]) WITH ORDINALITY runs (name, first, last, number) ORDER BY number
"""
_UNCHECKED = f"""
    SELECT split_part(reason, ' ', 1), count(*) FROM (
        SELECT reason FROM projection_engine.rejected
        WHERE rejected_at > now() - interval '1 day' AND {_STATE} = 'open' ORDER BY rejected_at DESC LIMIT 10000
    ) recent WHERE starts_with(reason, split_part(reason, ' ', 1) || ' could not check it') GROUP BY 1
"""
_REMOVE = "DELETE FROM projection_engine.rejected WHERE id = ANY(%s::bigint[])"
# A redacted message has the digest of its original, to keep a redelivery out. So it stays, and its new copy goes.
_KEEP_REDACTED = """
    WITH copies AS (DELETE FROM projection_engine.rejected WHERE digest = ANY(%(digests)s) RETURNING digest, reason)
    UPDATE projection_engine.rejected SET reason = copies.reason, dismissed = false
    FROM unnest(%(ids)s::bigint[], %(digests)s::bytea[]) redacted (id, digest) JOIN copies USING (digest)
    WHERE rejected.id = redacted.id
"""


class Rejected(TypedDict):
    id: int
    kind: Literal["invalid", "refused"]
    rejected_at: datetime
    user_ids: list[str]
    reason: str
    bytes: int
    state: State
    waits: bool  # Whether it waits for a damaged segment or an erasure, after which the service appends it.
    ordering_key: str | None  # The key and id that the message claims, if they can be read.
    event_id: str | None


class WholeRejected(Rejected, Bytes):
    pass


class Retried(TypedDict):
    accepted: int
    duplicate: int
    rejected: int
    dropped: NotRequired[int]
    erased: NotRequired[int]
    waiting: NotRequired[int]


class Dismissed(TypedDict):
    dismissed: int
    closed: int  # Messages that were dismissed or resent already.
    waiting: int  # Messages that the service has yet to append, which cannot be dismissed.


def _asked(service: Service, selection: Selection, state: State | None) -> dict[str, Any]:
    keys = selection.person(service.database)
    return selection.parameters() | {
        "keys": keys,
        "users": [user_of(key) for key in keys] if keys else None,
        "state": state,
    }


def _targets(service: Service, selection: Selection, everything: bool) -> dict[str, Any]:
    """The query parameters for the messages to act on. A message that is not open is chosen only by its id."""
    selection.check_deliberate(everything)
    resent.among_the_newest(service)
    for message_id in selection.ids:
        _whole(service, message_id)
    return _asked(service, selection, None if selection.ids else "open")


def select(
    service: Service,
    selection: Selection,
    limit: int | None = None,
    paging: Paging = FIRST,
    state: State | None = "open",
) -> list[Rejected]:
    resent.among_the_newest(service)
    sql = f"SELECT {_SUMMARY} {_CHOSEN} {paging.sql(limit)}"
    return service.database.records(sql, _asked(service, selection, state))


def count(service: Service, selection: Selection, state: State | None = "open") -> int:
    """Count the messages. Unlike `select`, this does not first search for messages that were resent."""
    return int(service.database.value(f"SELECT count(*) {_CHOSEN}", _asked(service, selection, state)))


def with_versions(service: Service, runs: Sequence[tuple[str, int, int]]) -> list[list[int]]:
    """For each aggregate's run of versions, the ids of the first messages that claim one of them."""
    if not runs:
        return []
    resent.among_the_newest(service)
    return service.database.values(_WITH_VERSIONS, arrays.columns(runs))


def unchecked(tx: Statements) -> dict[str, int]:
    """How many of the last day's messages each strict projector rejected because it could not check them."""
    return dict(tx.rows(_UNCHECKED))


def show(service: Service, message_id: int) -> WholeRejected:
    resent.among_the_newest(service)
    return _whole(service, message_id)


def _whole(service: Service, message_id: int) -> WholeRejected:
    if not (found := service.database.records(_ONE, [checked_serial("a rejected message's id", message_id)])):
        raise NotFound(f"there is no rejected message {message_id}; see `projections rejected list`")
    return cast(WholeRejected, with_message(found[0]))


@actions.recorded("dismiss rejected", fails_by="waiting")
def dismiss(service: Service, selection: Selection, everything: bool = False) -> Dismissed:
    """Stop counting the messages, unless they are rejected again. They are kept as long as other messages."""
    return cast(Dismissed, service.database.records(_DISMISS, _targets(service, selection, everything))[0])


def retry(service: Service, selection: Selection, everything: bool = False) -> Retried:
    """Append the messages again, for use once the cause has gone, such as a fast clock or a rule that has changed."""
    with actions.recording(service, "retry rejected", selection=selection, everything=everything) as entry:
        entry.count(counts := _retry(service, _targets(service, selection, everything)))
        if counts["rejected"] or "waiting" in counts:
            entry.fail("some were rejected again, or must wait; `projections rejected list` says why")
    return counts


def _retry(service: Service, asked: dict[str, Any]) -> Retried:
    counts, after = Counter[str](), 0
    appender = intake.Appender(service)
    suspects.forget(service)
    while page := service.database.rows(_NEXT, asked | {"after": after}):
        messages = [message_in(data, sent, number) for number, data, sent, _ in page]
        receipt = reduce(Receipt.then, appender.slices(_parsed(service, messages))).then(appender.give_up())
        waiting = {one.message.index for one in receipt.waiting}
        again = {quarantine.digest(rejection.message) for rejection in receipt.rejections}
        digests = {one.index: quarantine.digest(one) for one in messages}
        service.database.run(_REMOVE, [[one for one in digests if digests[one] not in again and one not in waiting]])
        if redacted := {one: digests[one] for one, _, _, stored in page if bytes(stored) != digests[one] in again}:
            service.database.run(_KEEP_REDACTED, {"ids": list(redacted), "digests": list(redacted.values())})
        counts.update(accepted=receipt.accepted, duplicate=receipt.duplicate, rejected=len(receipt.rejections))
        counts.update(dropped=receipt.dropped, erased=receipt.erased, waiting=len(waiting))
        after = page[-1][0]
    return cast(Retried, {"accepted": 0, "duplicate": 0, "rejected": 0} | dict(+counts))


def _parsed(service: Service, messages: list[Message]) -> ParsedBatch:
    """Parse the messages, and reject any that a device sent with a type that devices may no longer send."""
    batch = intake.parse(service, messages)
    events, batch.valid = batch.valid, []
    for one in events:
        if one.device_mark and (closed := service.registry.parser.closed_type(one)):
            batch.invalid.append(one.rejected(f"a user's token sent it, and may not send the type {closed!r}"))
        else:
            batch.valid.append(one)
    return batch
