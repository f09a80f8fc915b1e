"""Damage to the engine's own records, as an older process or a hand-written statement does it."""

import json

from models.events.keys import digest_of, slot_of
from tasks.journal import audit
from tasks.operations import verification

_STORE = """
    WITH head AS (UPDATE projection_engine.head SET position = position + 1 RETURNING position)
    INSERT INTO projection_engine.journal (position, received_at, slot, event_id, event_type, ordering_key, data)
    SELECT position, now(), %s, %s, %s, %s, %s FROM head
"""
_ERASE = """
    INSERT INTO projection_engine.tombstones (digest, finished_at) VALUES (%(digest)s, now());
    UPDATE projection_engine.head SET has_tombstones = true;
    DELETE FROM projection_engine.journal WHERE ordering_key = %(key)s
"""


def check_records(site, repair=False):
    """The reports of `verify`'s jobs, without those that compare rows."""
    jobs = verification.plan(site.service, repair=repair)
    return [verification.check(site.service, job) for job in jobs if job.projector == audit.NAME]


def store_blindly(site, *events):
    """As the first release does, which knows nothing of the archive, of merges or of corrections."""
    for event in events:
        key, data = f"user:{event['user_id']}", json.dumps(event).encode()
        site.sql(_STORE, [slot_of(key), event["event_id"], event["event_type"], key, data])


def erase_blindly(site, user):
    site.sql(_ERASE, {"digest": digest_of(f"user:{user}").hex(), "key": f"user:{user}"})
