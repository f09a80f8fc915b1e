"""Looking at rejected messages, and offering them to the journal again."""

import json
from collections import Counter
from typing import Any

from models.message import Message
from tasks import journal
from tasks.errors import NotFound
from tasks.names import checked_serial
from tasks.selection import Selection, with_message
from tasks.service import Service

_PAGE = 50  # Messages. One may be as large as Pub/Sub allows.

# An inline projector's refusal starts with its name.
_CHOSEN = """
    FROM projection_engine.rejected
    WHERE (%(ids)s IS NULL OR id = ANY(%(ids)s::bigint[]))
      AND (%(projector)s IS NULL OR starts_with(reason, %(projector)s || ' refused it'))
      AND (%(user_id)s IS NULL OR %(user_id)s = ANY(user_ids))
      AND (%(error)s IS NULL OR strpos(lower(reason), lower(%(error)s)) > 0)
"""
_LIST = f"SELECT id, rejected_at, user_ids, reason, octet_length(data) AS bytes {_CHOSEN} ORDER BY id LIMIT %(limit)s"
_NEXT = f"SELECT id, data, attributes {_CHOSEN} AND id > %(after)s ORDER BY id LIMIT {_PAGE}"
_ONE = "SELECT id, rejected_at, user_ids, reason, data, attributes FROM projection_engine.rejected WHERE id = %s"
_REMOVE = "DELETE FROM projection_engine.rejected WHERE id = ANY(%s::bigint[])"


def select(service: Service, selection: Selection, limit: int | None = None) -> list[dict[str, Any]]:
    return service.database.records(_LIST, selection.parameters() | {"limit": limit})


def show(service: Service, message_id: int) -> dict[str, Any]:
    if not (found := service.database.records(_ONE, [checked_serial("a rejected message's id", message_id)])):
        raise NotFound(f"there is no rejected message {message_id}; see `projections rejected list`")
    return with_message(found[0])


def retry(service: Service, selection: Selection, everything: bool = False) -> dict[str, int]:
    """For when the cause has gone: a clock was ahead, a zone was new, or a rule has changed."""
    selection.check_deliberate(everything)
    for message_id in selection.ids:
        show(service, message_id)
    counts, after = Counter({"accepted": 0, "duplicate": 0, "rejected": 0}), 0
    while page := service.database.rows(_NEXT, selection.parameters() | {"after": after}):
        messages = [Message(bytes(data), json.loads(sent or "{}"), line=number) for number, data, sent in page]
        receipt = journal.append(service, messages)
        again = {rejection.message.line for rejection in receipt.rejections}
        service.database.run(_REMOVE, [[message.line for message in messages if message.line not in again]])
        counts.update(accepted=receipt.accepted, duplicate=receipt.duplicate, rejected=len(again))
        after = page[-1][0]
    return dict(counts)
