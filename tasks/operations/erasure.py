"""Erasing a user, or any other key. The tombstone is committed first, so that beat can finish after a crash."""

import random
from typing import NotRequired, cast

from typing_extensions import TypedDict

from models.events.keys import user_of
from models.quantities import counted
from tasks.audit import actions
from tasks.db.errors import Outage, Problem, Unwritable
from tasks.journal import aliases, append_lock, browsing, entries, tombstones
from tasks.operations import pending_erasures
from tasks.operations.removal import Removal, without_ids
from tasks.queries import standing
from tasks.runtime.service import Service

WORKERS_LOCK = "finish erasures"
BEGUN = "the erasure has begun, and the workers will finish it once this is put right"


class Erasure(TypedDict):
    events: int
    rows: int
    dead_letters: int
    rejected: int
    warnings: NotRequired[list[str]]
    pending: NotRequired[list[str]]


class Erasable(TypedDict):
    user_ids: list[str]  # All the ids that are merged with this one.
    events: int


def forecast(service: Service, key: str) -> Erasable:
    keys = aliases.of_person(service.database, key)
    positions = browsing.positions_of(service.database, keys[:1], 0, entries.head(service.database))
    return {"user_ids": [str(user_of(one)) for one in keys], "events": len(positions)}


def erase(service: Service, key: str) -> Erasure:
    """Erase a key's person, and return the counts of what was removed. Until they are gone, `pending` says why.

    The result does not name the person, because Celery stores it.
    """
    with actions.recording(service, "erase", key=key) as entry:
        unknown = why_unknown(service, key)
        keys = tombstones.of_person(service.database, key)
        # An imported tombstone may belong to someone who has merges here, and whose other keys still need erasing.
        merged = [key] if aliases.of_person(service.database, key) != [key] else []
        if needed := {*merged, *keys} - tombstones.finished(service.database, keys).difference(merged):
            leave_tombstone(service, *needed)
            keys = list(dict.fromkeys([*keys, *tombstones.of_person(service.database, key)]))
        result = finish(service, *keys)
        if unknown and not any(result.values()):
            result["warnings"] = [f"{unknown}; later events with it are dropped"]
        if pending := pending_erasures.wait_for(service, keys):
            result["pending"] = pending
        entry.count(result)
        entry.leave_pending(*pending)
    return result


def finish(service: Service, *keys: str) -> Erasure:
    """Delete the data of keys that already have tombstones. If one key fails, this raises after doing the others."""
    removal = Removal(service, service.timing.erasure_lock_wait)
    try:
        removal.run(keys)
        for error in removal.failures:
            raise error
    except (Problem, Unwritable) as error:
        kind = type(error) if isinstance(error, Problem) else Problem
        raise kind(f"{BEGUN}: {without_ids(keys, error)}") from None
    return cast(Erasure, dict(removal.counts) | ({"warnings": removal.warnings} if removal.warnings else {}))


def why_unknown(service: Service, key: str) -> str | None:
    """A warning if the service holds nothing on the key, because erasing a mistyped id would ban that id."""
    state = standing.state_of(service, key)
    if state in ("erased", "erasing"):
        return "this id was erased before"
    return "the service has never seen this id" if state == "unknown" else None


def leave_tombstone(service: Service, *people: str, part_of: str | None = None) -> list[str]:
    """Add tombstones for all the keys of these people, and return those keys.

    It takes the append lock, so every message of a key is either stored before the tombstone or dropped.
    """
    with service.database.transaction() as tx:
        locked = append_lock.lock(service, tx)
        keys = tombstones.add(tx, locked, people, part_of)
        locked.save(tx)
    return keys


def finish_all(service: Service) -> None:
    """Finish the open erasures. Only one process does so at a time, so stuck erasures cannot occupy every worker."""
    if tombstones.unfinished(service.database) or tombstones.pending(service.database):
        with service.exclusively(WORKERS_LOCK) as alone:
            if alone:
                keys, removal = tombstones.unfinished(alone.database), Removal(alone, service.timing.task_slice)
                try:
                    removal.run(random.sample(keys, len(keys)))  # Shuffled, so that failing keys starve no others.
                except Outage as outage:
                    removal.failures.append(outage)
                pending_erasures.release(alone, tombstones.pending(alone.database))
                if removal.failures:
                    count = counted(len(tombstones.unfinished(alone.database)), "erasure")
                    raise Problem(f"{count} could not be finished: {without_ids(keys, removal.failures[-1])}")
