"""Finding the rejected messages that were later sent correctly, at no cost to appends.

Each message is read once for its `Claim`, and `same_id_events` is NULL until then. Afterwards that column holds the
number of events with the claimed key and id when `resent` was decided. If that number changes, as in an unmerge,
`resent` is decided again.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from time import monotonic
from typing import NamedTuple

from models.events.claims import claim_of, is_resend_of
from tasks.db import arrays
from tasks.db.errors import Damaged, Problem
from tasks.journal import aliases, lookup
from tasks.journal.selection import PAGE, messages
from tasks.runtime.service import Service

NEWEST = 500  # How many of the newest messages are checked before a list is read.
_SAMPLE = 5000  # Beat checks a random sample, so that its work is bounded and no message is left out for good.

_NEWEST = f"SELECT id FROM projection_engine.rejected ORDER BY id DESC LIMIT {NEWEST}"
_ANY = f"SELECT id FROM projection_engine.rejected ORDER BY random() LIMIT {_SAMPLE}"
_BY_ID = "SELECT id, data, attributes FROM projection_engine.rejected WHERE id = ANY(%(ids)s::bigint[])"
_UNREAD = f"{_BY_ID} AND same_id_events IS NULL"
# A reader of a list must not wait for an erasure or a redaction.
_IS_FREE = """rejected.id = number AND number IN (
    SELECT id FROM projection_engine.rejected WHERE id = ANY(%s::bigint[]) FOR NO KEY UPDATE SKIP LOCKED
)"""
_STORE_CLAIMS = f"""
    UPDATE projection_engine.rejected SET same_id_events = 0,
        (ordering_key, event_id, aggregate_id, aggregate_version) = (key, event, aggregate, version)
    FROM unnest(%s::bigint[], %s::text[], %s::text[], %s::text[], %s::int[])
        sent (number, key, event, aggregate, version)
    WHERE {_IS_FREE}
"""
# A merge is stored under the key that it names. Any other event is stored under the key that this was merged into.
_CHANGED = f"""
    SELECT number, id, keys, rejected_at, events FROM (
        SELECT id AS number, event_id AS id, rejected_at, same_id_events,
               ARRAY(SELECT named UNION SELECT {aliases.RESOLVED.replace("%(named)s", "named")}) AS keys
        FROM projection_engine.rejected, LATERAL (VALUES (ordering_key)) sent (named)
        WHERE id = ANY(%s::bigint[]) AND ordering_key IS NOT NULL AND event_id IS NOT NULL
    ) claims, LATERAL (SELECT sum({lookup.COUNT_UNDER_KEY})::int FROM unnest(keys) key) found (events)
    WHERE events <> same_id_events
"""
_DECIDE = f"""
    UPDATE projection_engine.rejected SET same_id_events = events, resent = is_resent
    FROM unnest(%s::bigint[], %s::int[], %s::boolean[]) sent (number, events, is_resent) WHERE {_IS_FREE}
"""


class _Changed(NamedTuple):
    number: int
    event_id: str
    keys: list[str]
    rejected_at: datetime
    events: int


def among_the_newest(service: Service) -> None:
    """Check the newest messages, so that a reader need not wait for beat. On a read-only database, do nothing."""
    with suppress(Problem):
        _look(service, _NEWEST, monotonic() + service.timing.link_search)


def among_all(service: Service) -> None:
    ends = monotonic() + service.timing.link_search
    while _look(service, _ANY, ends) and monotonic() < ends:
        pass


def _look(service: Service, which: str, ends: float) -> bool:
    """Check the messages that the query `which` selects. Returns whether any changed."""
    changed = 0
    for count in _steps(service, service.database.values(which)):
        changed += count
        if monotonic() >= ends:
            break
    return bool(changed)


def _steps(service: Service, chosen: list[int]) -> Iterator[int]:
    database = service.database
    for ids in map(arrays.array, arrays.chunks(chosen, NEWEST)):
        for page in messages(database, _UNREAD, {"ids": ids}):
            columns = arrays.columns((one.index, *claim_of(service.registry.parser, one)) for one in page)
            yield database.run(_STORE_CLAIMS, [*columns, columns[0]]).rowcount
        for some in arrays.chunks([*map(_Changed._make, database.rows(_CHANGED, [ids]))], PAGE):
            yield _decide(service, some)


def _decide(service: Service, changed: Sequence[_Changed]) -> int:
    """Decide `resent` for each message. A message whose event is in a damaged segment is left as it is."""
    try:
        stored = list(lookup.under_keys(service.database, {(key, one.event_id) for one in changed for key in one.keys}))
    except Damaged:
        return sum(_decide(service, [one]) for one in changed) if len(changed) > 1 else 0

    asked = {"ids": arrays.array(one.number for one in changed)}
    sent = {one.index: one for page in messages(service.database, _BY_ID, asked) for one in page}

    def is_resent(one: _Changed) -> bool:
        alike = (event for event in stored if event.ordering_key in one.keys and event.event_id == one.event_id)
        later = [event.message for event in alike if event.received_at > one.rejected_at] if one.number in sent else []
        return any(is_resend_of(service.registry.parser, event, sent[one.number]) for event in later)

    columns = arrays.columns((one.number, one.events, is_resent(one)) for one in changed)
    return int(service.database.run(_DECIDE, [*columns, columns[0]]).rowcount)
