"""Replay: refold the ordering key of a user, an event or a dead letter. What is already applied counts once."""

from dataclasses import asdict
from typing import Any

from tasks import dead_letters, retries
from tasks.errors import NotFound, Problem
from tasks.names import checked_id, key_of_user
from tasks.service import Service

_KEY_OF_EVENT = "SELECT ordering_key FROM projection_engine.journal WHERE event_id = %s"
_HAS_EVENTS = "SELECT ordering_key FROM projection_engine.journal WHERE ordering_key = %s LIMIT 1"


def replay(
    service: Service, user_id: str | None = None, event_id: str | None = None, dead_letter_id: int | None = None
) -> dict[str, Any]:
    if [user_id, event_id, dead_letter_id].count(None) != 2:
        raise Problem("name exactly one of user_id, event_id and dead_letter_id")
    if dead_letter_id is not None:
        return _replay_letter(service, dead_letters.show(service, dead_letter_id))
    if user_id is not None:
        key = service.database.value(_HAS_EVENTS, [key_of_user(user_id)])
    else:
        key = service.database.value(_KEY_OF_EVENT, [checked_id("event_id", event_id)])
    if key is None:
        raise NotFound(f"the journal has no {f'event {event_id!a}' if user_id is None else f'user {user_id!a}'}")
    return _replay(service, key, list(service.registry.projectors))


def discard(service: Service, dead_letter_id: int) -> dict[str, Any]:
    """Do without the event, and apply those that were held behind it."""
    letter = dead_letters.discard(service, dead_letter_id)
    declared = [name for name in service.registry.projectors if name == letter["projector"]]
    return _replay(service, letter["ordering_key"], declared)


def _replay_letter(service: Service, letter: dict[str, Any]) -> dict[str, Any]:
    if letter["projector"] is None:
        raise Problem(
            f"dead letter {letter['id']} is a conflict, and the first event with that event_id stands; "
            "send its content again under a new event_id if it is wanted, then discard it"
        )
    return _replay(service, letter["ordering_key"], [letter["projector"]])


def _replay(service: Service, key: str, names: list[str]) -> dict[str, Any]:
    attempts = {name: asdict(retries.attempt(service, service.registry.projector(name), key)) for name in names}
    return {"ordering_key": key, "ok": not any(one["error"] for one in attempts.values()), "projectors": attempts}
