"""Letting an erased id be used again. Events that occurred before the readmission are still dropped."""

from contextlib import suppress
from datetime import datetime

from typing_extensions import TypedDict

from models.events.keys import user_key
from tasks.audit import actions
from tasks.db import formats
from tasks.db.arguments import named
from tasks.db.errors import BadRequest, NotFound, Problem
from tasks.ingest import quarantine, rejected
from tasks.journal import append_lock, tombstones
from tasks.journal.selection import Selection
from tasks.operations import erasure, pending_erasures
from tasks.runtime.service import Service

_NOT_COMPLETE = "the erasure is not complete, and what is left of it could delete new data"


class Readmission(TypedDict):
    since: datetime
    changed: bool


@actions.recorded("readmit")
def readmit(service: Service, key: str, since: datetime | None = None) -> Readmission:
    """Readmit a key, unless it already is. Give `since` to repeat an earlier readmission after a restore."""
    if since and since > service.now():
        raise BadRequest("since is in the future; leave it out to readmit from now on")
    if key not in (known := tombstones.readmissions(service.database, [key])):
        raise NotFound(f"{named(key)} was never erased")
    if earlier := known[key]:
        return {"since": earlier, "changed": False}
    if pending := pending_erasures.wait_for(service, [key]):
        raise Problem(f"{_NOT_COMPLETE}: {'; '.join(pending)}")
    with service.database.transaction() as tx:
        tx.advisory_lock(erasure.WORKERS_LOCK, wait=True)  # A worker may be finishing the same erasure.
        append_lock.lock(service, tx)
        if not (since := tombstones.readmit(tx, key, since)):
            raise Problem(f"{_NOT_COMPLETE}; run `projections erase` again, which says why")
        formats.require(tx, "an erased user was readmitted")
    return {"since": since, "changed": True}


def append_held(service: Service) -> None:
    """Append the messages of inactive people who came back during their erasure, once the erasure is complete."""
    held = {number: set(map(user_key, users)) for number, _, users in quarantine.held(service.database)}
    inactive = tombstones.inactive(service.database, set[str]().union(*held.values()))
    waiting = tombstones.erased(service.database, inactive) if inactive else set()
    if ready := [number for number, keys in held.items() if not keys & waiting]:
        with suppress(NotFound):  # Another process is appending them.
            rejected.retry(service, Selection(ids=ready))
