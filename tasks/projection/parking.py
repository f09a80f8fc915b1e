"""Parking a key in one projector at its first failure, and releasing it. The caller holds the key's lane."""

import logging
import sysconfig
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from traceback import extract_tb
from typing import Any

from models.errors import storable
from models.events.concealing import masked_text, traceback_of
from models.projection.projector import Projector, Refused
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.db.errors import UniqueViolation
from tasks.journal import lookup, segments
from tasks.projection import counters, dead_letters, parked_keys
from tasks.projection.checkpoints import Lane
from tasks.projection.dead_letters import NO_EVENT
from tasks.runtime.service import Service
from tasks.runtime.wakeups import project_lane, retry_parked

log = logging.getLogger(__name__)

_NO_EVENT = {"event_id": "", "event_type": "", "text": "", "attributes": None}
_OWN_WORDS = {
    "Unwritable": "PostgreSQL refuses a row",
    "UniqueViolation": "a unique value is taken",
    "Damaged": "stored events cannot be read",
    "WorkerLost": "a fold ended its process",
}
_CAUSES_SHOWN = 3
_LIBRARY_PATHS = (
    *(f"{Path(__file__).parents[2] / package}/" for package in ("models", "tasks", "workers")),
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    "<",
)

_PARK = """
    INSERT INTO projection_engine.parked (projector, ordering_key, position, dead_letter_id, retry_at)
    VALUES (%s, %s, %s, %s, clock_timestamp() + %s * interval '1 second')
    ON CONFLICT (projector, ordering_key) DO UPDATE SET position = excluded.position, retry_at = excluded.retry_at
"""
# A letter is deleted if its event succeeded before the retries ran out, since it never was dead.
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
_RETRY_NOW = """
    UPDATE projection_engine.parked SET retry_at = now() WHERE projector = %s AND ordering_key = ANY(%s::text[])
"""
_RETRY_FAILING = """
    UPDATE projection_engine.parked SET retry_at = now() FROM projection_engine.dead_letters letter
    WHERE letter.id = dead_letter_id AND strpos(error, %s) > 0
"""
_AWAITED = """
    SELECT DISTINCT error FROM projection_engine.parked, LATERAL (
        SELECT error FROM projection_engine.dead_letters WHERE id = dead_letter_id OFFSET 0
    ) letter WHERE starts_with(error, 'Damaged: ')
"""
_SUPERSEDE = "UPDATE projection_engine.dead_letters SET state = 'retrying' WHERE id = %s AND state = 'dead'"
_PAUSE_AT_CAP = """
    UPDATE projection_engine.projectors SET paused = 'cap'
    WHERE name = %s AND paused IS NULL AND (SELECT count(*) FROM projection_engine.parked WHERE projector = name) >= %s
"""
# Two statements, so that the count is of what was committed when the lock was granted.
_COUNT = """
    SELECT FROM projection_engine.projectors WHERE name = %(name)s FOR UPDATE;
    SELECT count(*), (SELECT paused FROM projection_engine.projectors WHERE name = %(name)s)
    FROM projection_engine.parked WHERE projector = %(name)s
"""
_LIFT_CAP = """
    UPDATE projection_engine.projectors SET paused = NULL
    WHERE name = %s AND paused = 'cap' AND (SELECT count(*) FROM projection_engine.parked WHERE projector = name) <= %s
    RETURNING (SELECT count(*) FROM projection_engine.checkpoints WHERE projector = name)
"""
_ERRORS = """
    SELECT error FROM projection_engine.parked JOIN projection_engine.dead_letters letter ON letter.id = dead_letter_id
    WHERE parked.projector = %s ORDER BY letter.id DESC LIMIT 1000
"""


@dataclass(frozen=True)
class Failure:
    ordering_key: str
    position: int
    error: str
    traceback: str = ""
    refusal: str | None = None  # The reason to give if the append can still reject the event.
    counts: bool = True  # Only an event that fails alone uses up an attempt.
    where: str = ""

    @classmethod
    def of(cls, ordering_key: str, position: int, error: BaseException) -> "Failure":
        text, traceback = storable(masked_text(error)), storable(traceback_of(error))
        refusal = text[:1000] if isinstance(error, Refused | UniqueViolation) else None
        summary = storable(f"{type(error).__name__}: {text}")[:1000]
        return cls(ordering_key, position, summary, traceback[-20_000:], refusal, where=raised_at(error))

    @classmethod
    def crash(cls, ordering_key: str, position: int, *, alone: bool) -> "Failure":
        error = "WorkerLost: the process died or hung while folding this event"
        return cls(ordering_key, position, error, "No traceback: see the worker's log at the time.", counts=alone)


def raised_at(error: BaseException) -> str:
    """The last line of the team's own code in the traceback, as text to append to a log line. It names no user."""
    own = [frame for frame in extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARY_PATHS)]
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""


def past_cap(service: Service, tx: Transaction, lane: Lane, keys: Sequence[str]) -> Sequence[str]:
    """The keys for which MAX_PARKED_KEYS has no room. Other lanes that park keys wait for this transaction."""
    if not (new := [key for key in keys if key not in lane.parked]):
        return []
    parked, paused = tx.row(_COUNT, {"name": lane.projector.name})
    # A projector that was resumed at its cap may park one more key, which pauses it again.
    return new[max(service.settings.max_parked_keys - parked, 0 if paused else 1) :]


def lift_cap(service: Service, projector: Projector) -> None:
    """Resume the projector at half of MAX_PARKED_KEYS, so that a few releases do not restart broken code."""
    if lanes := service.database.value(_LIFT_CAP, [projector.name, service.settings.max_parked_keys // 2]):
        log.info("%s is running again: enough of its parked keys were released", projector.name)
        service.wake([project_lane(projector.name, lane) for lane in range(lanes)])


def park(service: Service, tx: Transaction, lane: Lane, failures: Iterable[tuple[Failure, int]]) -> None:
    """Record each failure, with the position that the key's rows reflect, and schedule its retry."""
    already = len(lane.parked)
    delays = {_park(tx, lane, failure, position) for failure, position in failures}
    name = lane.projector.name
    service.wake_after(tx, *(retry_parked(name, delay) for delay in delays if delay is not None))
    service.wake_after(tx, *(service.registry.after_dead_letter if None in delays else ()))
    if len(lane.parked) > already and tx.run(_PAUSE_AT_CAP, [name, service.settings.max_parked_keys]).rowcount:
        log.error("%s is paused: it has reached MAX_PARKED_KEYS; see `projections dlq list`", name)


def _park(tx: Transaction, lane: Lane, failure: Failure, position: int) -> float | None:
    name, key = lane.projector.name, failure.ordering_key
    before = parked_keys.of_keys(tx, lane.projector, [key]).get(key)
    _, letter_id, failed_at, attempts, discarded = before or (0, None, 0, 0, False)
    # A damaged segment fails even a discarded event. That needs a new letter, as `dlq list` hides discarded ones.
    if letter_id and (failed_at != failure.position or (discarded and segments.named_in(failure.error))):
        if failure.position < failed_at:  # The later event is not resolved, and will fail again when it is reached.
            tx.run(_SUPERSEDE, [letter_id])
        release(tx, lane, [key])
        letter_id, attempts = None, 0
    if failure.counts:
        attempts += 1
    delay = lane.projector.retry.delay(attempts)
    state = "dead" if delay is None else "retrying"
    event = lookup.at(tx, failure.position)  # None if it was erased meanwhile.
    record: dict[str, Any] = (event._asdict() if event else _NO_EVENT) | vars(failure)
    record |= {"projector": name, "attempts": attempts, "state": state}
    is_stored = event or failure.position == NO_EVENT
    if is_stored and (letter_id := dead_letters.record(tx, letter_id, record)):
        tx.run(_PARK, [name, key, position, letter_id, delay])
        lane.parked.add(key)
        counters.count_error(lane.counters, record["event_type"], lane.projector.event_types or ())
        kind = failure.error.partition(":")[0]  # The rest may name the user, and no erasure reaches a log.
        how = f"at position {failure.position} ({state}) with {kind!r}{failure.where}"
        log.warning("%s failed %s; see `projections dlq show %d`", name, how, letter_id)
    return delay


def causes(tx: Statements, projector: Projector) -> list[str]:
    """Why the projector's keys are parked: the latest error of each class, and then other recent errors."""
    errors, by_class = tx.values(_ERRORS, [projector.name]), dict[str, str]()
    for error in errors:
        by_class.setdefault(error.partition(":")[0], error)
    return list(dict.fromkeys([*by_class.values(), *errors]))[:_CAUSES_SHOWN]


def in_own_words(errors: Iterable[str]) -> list[str]:
    """Fixed descriptions of the errors, safe to show to anyone. Even an error's class name is a fold's choice."""
    return list(dict.fromkeys(_OWN_WORDS.get(error.partition(":")[0], "a fold failed") for error in errors))


def retry_now(service: Service, tx: Transaction, lane: Lane, ordering_keys: Collection[str]) -> None:
    """Retry any of these keys that are parked, since a correction may have removed the cause."""
    if parked := lane.parked.intersection(ordering_keys):
        tx.run(_RETRY_NOW, [lane.projector.name, arrays.array(parked)])
        service.wake_after(tx, retry_parked(lane.projector.name))


def awaited_segments(tx: Statements) -> list[str]:
    """The errors of the damaged segments that parked keys wait for."""
    return tx.values(_AWAITED)


def retry_those_failing(tx: Statements, error: str) -> None:
    """Make the keys whose error contains this text due for a retry. The next sweep finds them."""
    tx.run(_RETRY_FAILING, [error])


def release(tx: Transaction, lane: Lane, ordering_keys: Collection[str]) -> None:
    if parked := lane.parked.intersection(ordering_keys):
        tx.run(_RELEASE, [lane.projector.name, arrays.array(parked)])
        lane.parked -= parked
