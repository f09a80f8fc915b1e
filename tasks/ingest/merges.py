"""Merges at the append, which holds the lock: moving the old user's events, and rekeying those that name them."""

from collections.abc import Sequence
from itertools import pairwise

import msgspec

from models.errors import Invalid
from models.events.corrections import MERGED, MOVED, Merged
from models.events.documents import encoded
from models.events.envelope import Event
from models.events.keys import digest_of, user_key
from models.events.message import Rejection
from models.events.parsed import Parsed
from tasks.db import arrays
from tasks.db.database import Transaction
from tasks.journal import aliases
from tasks.journal.append_lock import Head
from tasks.runtime.service import Service

_MOVE_DISCARDS = """
    UPDATE projection_engine.discards SET ordering_key = new FROM unnest(%s::text[], %s::text[]) moves (old, new)
    WHERE ordering_key = old
"""


def rekey(tx: Transaction, events: Sequence[Parsed]) -> None:
    known = aliases.of_keys(tx, {parsed.ordering_key for parsed in events})
    for parsed in events:
        if not isinstance(parsed.event, Merged):
            parsed.ordering_key = known.resolved(parsed.ordering_key)


def segments(service: Service, new: list[Parsed]) -> list[list[Parsed]]:
    """`carry_out` puts merges first. Where an inline rule could tell, the events before a merge go in on their own."""
    if not any(one.inline and one.owns(user_key("")) for one in service.registry.projectors.values()):
        return [new]
    starts = [at for at in range(1, len(new)) if new[at].event_type == MERGED != new[at - 1].event_type]
    return [new[start:end] for start, end in pairwise([0, *starts, len(new)])]


def carry_out(
    service: Service, tx: Transaction, locked: Head, new: list[Parsed]
) -> tuple[list[Parsed], dict[str, Rejection]]:
    """The entries to insert, and the rejected merges by their ids.

    The merges come first, each with an entry under the user that it moves events to.
    """
    if not (merges := [(one, user_key(one.event.into_user_id)) for one in new if type(one.event) is Merged]):
        return new, {}
    known = aliases.of_keys(tx, [key for parsed, into in merges for key in (parsed.ordering_key, into)])
    done, repeated, rejected = list[Parsed](), list[Parsed](), dict[str, Rejection]()
    for parsed, into in merges:
        try:
            (done if known.merge(parsed.ordering_key, into) else repeated).append(parsed)
        except Invalid as reason:
            rejected[parsed.event.event_id] = parsed.rejected(str(reason))
    first = [*done, *repeated, *(_moved(parsed, known.resolved(parsed.ordering_key)) for parsed in done)]
    others = [parsed for parsed in new if not isinstance(parsed.event, Merged)]
    if done:
        locked.has_aliases, last = True, locked.position + len(first)
        moves = {parsed.ordering_key: (known.resolved(parsed.ordering_key), last) for parsed in done}
        before = aliases.move(tx, moves)
        tx.run(_MOVE_DISCARDS, arrays.columns((old, into) for old, (into, _) in moves.items()))
        for extension in service.registry.extensions:
            extension.on_rewrite(service, tx, before)
        rekey(tx, others)
    return first + others, rejected


def _moved(merge: Parsed, key: str) -> Parsed:
    event = Event(event_id=f"{MOVED}:{digest_of(merge.event.event_id).hex()}", occurred_at=merge.event.occurred_at)
    data = encoded({"event_type": MOVED, "event_id": event.event_id, "occurred_at": event.occurred_at})
    return Parsed(msgspec.structs.replace(merge.message, data=data, attributes=None), data.decode(), MOVED, key, event)
