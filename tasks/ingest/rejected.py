"""Looking at rejected messages, and offering them to the journal again."""

from collections import Counter
from datetime import datetime
from functools import reduce
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from models.events.keys import user_of
from models.events.message import Message, Receipt
from models.events.parsed import ParsedBatch
from tasks.audit import actions
from tasks.db.arguments import checked_serial
from tasks.db.database import Statements
from tasks.db.errors import NotFound
from tasks.ingest import intake, quarantine, suspects
from tasks.journal.selection import FIRST, PAGE, Bytes, Paging, Selection, message_in, with_message
from tasks.runtime.service import Service

# An inline projector's refusal starts with its name.
_KIND = "CASE WHEN reason ~ '^[a-z0-9_]+ (refused it|could not check it)' THEN 'refused' ELSE 'invalid' END"
_SUMMARY = f"id, {_KIND} AS kind, rejected_at, user_ids, reason, octet_length(data) AS bytes"
_CHOSEN = f"""
    FROM projection_engine.rejected
    WHERE (%(ids)s IS NULL OR id = ANY(%(ids)s::bigint[]))
      AND (%(projector)s IS NULL OR starts_with(reason, %(projector)s || ' refused it')
           OR starts_with(reason, %(projector)s || ' could not check it'))
      AND (%(users)s::text[] IS NULL OR user_ids && %(users)s::text[])
      AND (%(error)s IS NULL OR strpos(lower(reason), lower(%(error)s)) > 0)
      AND (%(kind)s IS NULL OR {_KIND} = %(kind)s)
"""
_NEXT = f"SELECT id, data, attributes, digest {_CHOSEN} AND id > %(after)s ORDER BY id LIMIT {PAGE}"
_ONE = f"SELECT {_SUMMARY}, data, attributes FROM projection_engine.rejected WHERE id = %s"
_UNCHECKED = """
    SELECT split_part(reason, ' ', 1), count(*) FROM (
        SELECT reason FROM projection_engine.rejected
        WHERE rejected_at > now() - interval '1 day' ORDER BY rejected_at DESC LIMIT 10000
    ) recent WHERE starts_with(reason, split_part(reason, ' ', 1) || ' could not check it') GROUP BY 1
"""
_REMOVE = "DELETE FROM projection_engine.rejected WHERE id = ANY(%s::bigint[])"
# A redacted message has the digest of its original, to keep a redelivery out. So it stays, and its new copy goes.
_KEEP_REDACTED = """
    WITH copies AS (DELETE FROM projection_engine.rejected WHERE digest = ANY(%(digests)s) RETURNING digest, reason)
    UPDATE projection_engine.rejected SET reason = copies.reason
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


class WholeRejected(Rejected, Bytes):
    pass


class Retried(TypedDict):
    accepted: int
    duplicate: int
    rejected: int
    dropped: NotRequired[int]
    waiting: NotRequired[int]


def _asked(service: Service, selection: Selection) -> dict[str, Any]:
    keys = selection.person(service.database)
    return selection.parameters() | {"users": [user_of(key) for key in keys] if keys else None}


def select(service: Service, selection: Selection, limit: int | None = None, paging: Paging = FIRST) -> list[Rejected]:
    return service.database.records(f"SELECT {_SUMMARY} {_CHOSEN} {paging.sql(limit)}", _asked(service, selection))


def count(service: Service, selection: Selection) -> int:
    return int(service.database.value(f"SELECT count(*) {_CHOSEN}", _asked(service, selection)))


def unchecked(tx: Statements) -> dict[str, int]:
    """How many of the last day's messages each strict projector rejected because it could not check them."""
    return dict(tx.rows(_UNCHECKED))


def show(service: Service, message_id: int) -> WholeRejected:
    if not (found := service.database.records(_ONE, [checked_serial("a rejected message's id", message_id)])):
        raise NotFound(f"there is no rejected message {message_id}; see `projections rejected list`")
    return cast(WholeRejected, with_message(found[0]))


@actions.recorded("retry rejected")
def retry(service: Service, selection: Selection, everything: bool = False) -> Retried:
    """Useful once the cause has gone: a clock was ahead, a zone was new, or a rule has changed."""
    selection.check_deliberate(everything)
    for message_id in selection.ids:
        show(service, message_id)
    counts, after = Counter[str](), 0
    appender = intake.Appender(service)
    suspects.forget(service)
    while page := service.database.rows(_NEXT, _asked(service, selection) | {"after": after}):
        messages = [message_in(data, sent, number) for number, data, sent, _ in page]
        receipt = reduce(Receipt.then, appender.slices(_parsed(service, messages))).then(appender.give_up())
        waiting = {one.message.index for one in receipt.waiting}
        again = {quarantine.digest(rejection.message) for rejection in receipt.rejections}
        digests = {one.index: quarantine.digest(one) for one in messages}
        service.database.run(_REMOVE, [[one for one in digests if digests[one] not in again and one not in waiting]])
        if redacted := {one: digests[one] for one, _, _, stored in page if bytes(stored) != digests[one] in again}:
            service.database.run(_KEEP_REDACTED, {"ids": list(redacted), "digests": list(redacted.values())})
        counts.update(accepted=receipt.accepted, duplicate=receipt.duplicate, rejected=len(receipt.rejections))
        counts.update(dropped=receipt.dropped, waiting=len(waiting))
        after = page[-1][0]
    return cast(Retried, {"accepted": 0, "duplicate": 0, "rejected": 0} | dict(+counts))


def _parsed(service: Service, messages: list[Message]) -> ParsedBatch:
    """A device's type may have been closed since, or its message may now be read as another."""
    batch = intake.parse(service, messages)
    events, batch.valid = batch.valid, []
    for one in events:
        if one.device_mark and (closed := service.registry.parser.closed_type(one)):
            batch.invalid.append(one.rejected(f"a user's token sent it, and may not send the type {closed!r}"))
        else:
            batch.valid.append(one)
    return batch
