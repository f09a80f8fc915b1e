"""Letting an erased id be used again. What occurred before that stays erased, however often it is sent."""

from datetime import datetime

from typing_extensions import TypedDict

from tasks.audit import actions
from tasks.db import formats
from tasks.db.arguments import named
from tasks.db.errors import BadRequest, NotFound, Problem
from tasks.journal import append_lock, tombstones
from tasks.operations import erasure, pending_erasures
from tasks.runtime.service import Service

_NOT_COMPLETE = "the erasure is not complete, and what is left of it could delete new data"


class Readmission(TypedDict):
    since: datetime
    changed: bool


@actions.recorded("readmit")
def readmit(service: Service, key: str, since: datetime | None = None) -> Readmission:
    """`since` repeats an earlier readmission, after a restore. A key that is readmitted stays as it is."""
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
