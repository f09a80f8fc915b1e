"""Parking one key in one projector from its first failure, and releasing it. The caller holds the key's lane."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from traceback import format_exception

from models.projector import Refused
from tasks import arrays, tallies
from tasks.checkpoints import Lane
from tasks.database import Taken, Transaction
from tasks.service import Service
from tasks.work import PUBLISH_DEAD_LETTERS, retry_parked

log = logging.getLogger(__name__)

_PARKED = """
    SELECT letter.id, letter.position, letter.attempts
    FROM projection_engine.parked JOIN projection_engine.dead_letters letter ON letter.id = dead_letter_id
    WHERE parked.projector = %s AND parked.ordering_key = %s
"""
_NEW_LETTER = """
    INSERT INTO projection_engine.dead_letters
        (projector, ordering_key, position, event_id, event_type, data, attributes, error, traceback, attempts, state)
    SELECT %(projector)s, ordering_key, position, event_id, event_type, data, attributes,
           %(error)s, %(traceback)s, %(attempts)s, %(state)s
    FROM projection_engine.journal WHERE position = %(position)s RETURNING id, event_type
"""
_FAILED_AGAIN = """
    UPDATE projection_engine.dead_letters
    SET error = %(error)s, traceback = %(traceback)s, attempts = %(attempts)s, last_failed_at = now(),
        state = CASE WHEN state = 'discarded' THEN state ELSE %(state)s END
    WHERE id = %(id)s RETURNING id, event_type
"""
_PARK = """
    INSERT INTO projection_engine.parked (projector, ordering_key, position, dead_letter_id, retry_at)
    VALUES (%s, %s, %s, %s, clock_timestamp() + %s * interval '1 second')
    ON CONFLICT (projector, ordering_key) DO UPDATE SET position = excluded.position, retry_at = excluded.retry_at
"""
# An event that went through before its retries ran out never was a dead letter.
_RELEASE = """
    WITH released AS (
        DELETE FROM projection_engine.parked WHERE projector = %s AND ordering_key = ANY(%s::text[])
        RETURNING dead_letter_id AS id
    ), forgotten AS (
        DELETE FROM projection_engine.dead_letters WHERE id IN (SELECT id FROM released) AND state = 'retrying'
    )
    UPDATE projection_engine.dead_letters SET state = 'resolved', closed_at = now()
    WHERE id IN (SELECT id FROM released) AND state = 'dead'
"""
_SUPERSEDE = "UPDATE projection_engine.dead_letters SET state = 'retrying' WHERE id = %s AND state = 'dead'"
_PAUSE_AT_CAP = """
    UPDATE projection_engine.projectors SET paused = 'cap'
    WHERE name = %s AND paused IS NULL AND (SELECT count(*) FROM projection_engine.parked WHERE projector = name) >= %s
"""


@dataclass(frozen=True)
class Failure:
    ordering_key: str
    position: int
    error: str
    traceback: str = ""
    refusal: str | None = None  # The reason to give if the event can still be rejected.
    counts: bool = True  # Only an event that fails alone uses up an attempt.

    @classmethod
    def of(cls, ordering_key: str, position: int, error: BaseException) -> "Failure":
        lines = format_exception(error)
        refusal = _storable(str(error))[:1000] if isinstance(error, Refused | Taken) else None
        summary = _storable(f"{type(error).__name__}: {error}")[:1000]
        return cls(ordering_key, position, summary, _storable("".join(lines))[-20_000:], refusal)

    @classmethod
    def death(cls, ordering_key: str, position: int, *, alone: bool) -> "Failure":
        error = "WorkerLost: the process died or hung while folding this event"
        return cls(ordering_key, position, error, "No traceback: see the worker's log at the time.", counts=alone)


def _storable(text: str) -> str:
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def park(service: Service, tx: Transaction, lane: Lane, failures: Iterable[tuple[Failure, int]]) -> None:
    """Record each failure, with the position that the key's rows stand at, and schedule its retry."""
    already = len(lane.parked)
    delays = {_park(tx, lane, failure, position) for failure, position in failures}
    name = lane.projector.name
    service.wake_after(tx, *(PUBLISH_DEAD_LETTERS if delay is None else retry_parked(name, delay) for delay in delays))
    if len(lane.parked) > already and tx.run(_PAUSE_AT_CAP, [name, service.settings.max_parked_keys]).rowcount:
        log.error("%s is paused: it has reached MAX_PARKED_KEYS; see `projections dlq list`", name)


def _park(tx: Transaction, lane: Lane, failure: Failure, position: int) -> float | None:
    name, key = lane.projector.name, failure.ordering_key
    letter_id, failed_at, attempts = tx.row(_PARKED, [name, key]) or (None, 0, 0)
    if letter_id and failed_at != failure.position:
        if failure.position < failed_at:  # The later event is still unsolved, and will fail anew when its turn comes.
            tx.run(_SUPERSEDE, [letter_id])
        release(tx, lane, [key])
        letter_id, attempts = None, 0
    attempts += failure.counts
    delay = lane.projector.retry.delay(attempts)
    state = "dead" if delay is None else "retrying"
    record = vars(failure) | {"projector": name, "id": letter_id, "attempts": attempts, "state": state}
    if letter := tx.row(_FAILED_AGAIN if letter_id else _NEW_LETTER, record):  # None if it was erased meanwhile.
        tx.run(_PARK, [name, key, position, letter[0], delay])
        lane.parked.add(key)
        tallies.count_error(lane, letter[1])
        log.warning("%s failed on %r at position %d (%s): %r", name, key, failure.position, state, failure.error)
    return delay


def release(tx: Transaction, lane: Lane, ordering_keys: Collection[str]) -> None:
    if parked := lane.parked.intersection(ordering_keys):
        tx.run(_RELEASE, [lane.projector.name, arrays.array(parked)])
        lane.parked -= parked
