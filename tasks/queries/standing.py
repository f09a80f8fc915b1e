"""What the service knows of a user's id: whether it has events, was merged or was erased, and which ids are like it."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from models.events.corrections import MOVED
from models.events.keys import PREFIXES, user_key, user_of
from tasks.inbox import of_a_key as inbox
from tasks.ingest import quarantine
from tasks.journal import aliases, browsing, entries, lookup, tombstones
from tasks.runtime.service import Service

# waiting: only rejected messages, conflicts or inbox entries name the id. erasing: its erasure is not complete.
State = Literal["known", "merged", "waiting", "erasing", "erased", "unknown"]
_LOOKED_AT = 100  # How many of a key's first entries `count_events` checks for the markers that merges leave.
_PREFIX = PREFIXES["user_id"]


@dataclass
class Standing:
    user_id: str
    state: State
    into_user_id: str | None  # The user whom this id was merged into, if any.
    merged_user_ids: list[str]  # The other ids whose events count for the same user.
    accepted_since: datetime | None  # If the id was erased and readmitted, the time from which its events count.
    near: list[str]  # If the id has no events: known ids that differ from it only in case, spaces, quotes or the like.


def state_of(service: Service, key: str) -> State:
    database = service.database
    if tombstones.erased(database, [key]):
        return "erasing" if tombstones.times(database, [key]) else "erased"
    if aliases.resolved(database, key) != key:
        return "merged"
    if count_events(service, key):
        return "known"
    is_named = quarantine.holds(database, key) or any(inbox.held_on(database, service.registry.parser, [key]))
    return "waiting" if is_named else "unknown"


def of_user(service: Service, user_id: str) -> Standing:
    state = state_of(service, key := user_key(user_id))
    owner, *others = (str(user_of(one)) for one in aliases.of_person(service.database, key))
    return Standing(
        user_id,
        state,
        into_user_id=owner if state == "merged" else None,
        merged_user_ids=[one for one in others if one != user_id],
        accepted_since=tombstones.readmissions(service.database, [key]).get(key),
        near=[] if state in ("known", "merged") else near(service, user_id),
    )


def near(service: Service, user_id: str) -> list[str]:
    others = (user_key(one) for one in dict.fromkeys(_spellings(user_id)) if one and one != user_id)
    known = aliases.of_keys(service.database, keys := list(others))
    return [str(user_of(key)) for key in keys if count_events(service, known.resolved(key))]


def _spellings(user_id: str) -> Iterator[str]:
    visible = "".join(one for one in unicodedata.normalize("NFKC", user_id) if unicodedata.category(one) != "Cf")
    for text in (user_id.strip(), visible.strip().strip("\"'`,.;").removeprefix(_PREFIX)):
        yield from (text, text.lower(), text.upper(), text.capitalize(), f"{text} ", f" {text}", _PREFIX + text)


def count_events(service: Service, key: str) -> int:
    """The number of a key's events. The markers that a merge and its void leave under a key are not counted."""
    positions = browsing.positions_of(database := service.database, [key], 0, entries.head(database))
    first = lookup.identities(database, positions[:_LOOKED_AT], placeholders=True)
    return len(positions) - sum(one.event_type == MOVED for one in first)
