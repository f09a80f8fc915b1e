"""Voids, amendments and merges among the events of every tenth user."""

from collections import deque
from collections.abc import Iterable, Iterator
from random import Random
from typing import Any

Event = dict[str, Any]

_SHARE = 0.01  # The share of those users' recalls that gets each kind of correction.
# A correction refolds its user's whole history. So corrections become rarer, or a long run's load would grow without
# limit.
_RARER_EVERY = 100_000  # Events.
_HELD_EVENTS = 500  # How far apart a correction and its target are sent.


def is_corrected(user_id: str) -> bool:
    return user_id.endswith("0") or user_id.startswith("guest")


def with_corrections(events: Iterable[Event], seed: int) -> Iterator[Event]:
    held = deque[tuple[int, Event]]()
    for number, event in enumerate(events):
        while held and held[0][0] <= number:
            yield held.popleft()[1]
        if event["event_type"] == "ItemRecalled" and is_corrected(event["user_id"]):
            chance = Random(f"{seed} {event['event_id']}")  # The same for a repeated event.
            event, *later = _corrected(event, chance, _SHARE / (1 + number // _RARER_EVERY))
            held += ((number + _HELD_EVENTS, one) for one in later)
        yield event


def _corrected(event: Event, chance: Random, share: float) -> list[Event]:
    """The event and perhaps a correction, in either order."""
    own = {"event_id": f"fix_{event['event_id']}", "occurred_at": event["occurred_at"], "user_id": event["user_id"]}
    guest = {"user_id": f"guest_{event['event_id']}"}
    kinds = [
        [event, own | {"event_type": "projections.Voided", "voided_event_id": event["event_id"]}],
        [event, own | {"event_type": "projections.Amended", "event": event | {"recall_quality": 0}}],
        [event | guest, own | guest | {"event_type": "projections.Merged", "into_user_id": event["user_id"]}],
    ]
    return chance.sample(chance.choice(kinds), 2) if chance.random() < share * len(kinds) else [event]
