"""Recording dead letters, looking at them, and discarding and erasing them.

A letter is `retrying` while its policy has attempts left, then `dead`, and in the end `resolved` or `discarded`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, cast

from typing_extensions import TypedDict

from models.events.envelope import RESERVED
from models.events.message import Message
from tasks.db import arrays
from tasks.db.arguments import checked_serial
from tasks.db.database import Statements, Transaction
from tasks.db.errors import NotFound, Problem
from tasks.journal import append_lock, lookup, segments
from tasks.journal.kept_messages import KeptMessage, KeptMessages
from tasks.journal.selection import FIRST, MENTIONS, Bytes, Paging, Selection, messages, with_message
from tasks.projection import checkpoints
from tasks.runtime.extension import extension_running, extensions_of
from tasks.runtime.service import Service
from tasks.runtime.wakeups import retry_parked

NO_EVENT = 0  # The position of a failure that no event causes, as when a stray row cannot be deleted.
OPEN = ("retrying", "dead")
STATES = (*OPEN, "resolved", "discarded")

DERIVED = f"{RESERVED}SourceRow"  # In place of an event's type, for a row on which a derived table's function failed.

_KIND = f"""
    CASE WHEN projector IS NULL THEN 'conflict' WHEN position IS NOT NULL THEN 'fold'
         WHEN event_type = '{DERIVED}' THEN 'row' ELSE 'message' END
"""
KEPT = KeptMessages(
    "projection_engine.dead_letters",
    "position, CASE WHEN position IS NOT NULL THEN event_type END, ARRAY[ordering_key], first_failed_at",
    ("error", "traceback"),
    where="projector IS NULL OR position IS NOT NULL",
)
_SUMMARY = f"""
    id, {_KIND} AS kind, state, projector, ordering_key, position, event_id, event_type, error, attempts,
    first_failed_at, last_failed_at, closed_at
"""
_CHOSEN = f"""
    FROM projection_engine.dead_letters
    WHERE state = ANY(%(states)s) AND (%(ids)s IS NULL OR id = ANY(%(ids)s::bigint[])) AND id <= coalesce(%(to_id)s, id)
      AND (%(projector)s IS NULL OR projector = %(projector)s)
      AND (%(keys)s::text[] IS NULL OR ordering_key = ANY(%(keys)s::text[]))
      AND (%(error)s IS NULL OR strpos(lower(error), lower(%(error)s)) > 0)
      AND (%(kind)s IS NULL OR {_KIND} = %(kind)s)
"""
_FATE = """
    SELECT coalesce((SELECT state FROM projection_engine.dead_letters WHERE id = %(id)s), 'resolved') AS state, (
        SELECT dead_letter_id FROM projection_engine.parked
        WHERE projector = %(projector)s AND ordering_key = %(ordering_key)s AND dead_letter_id <> %(id)s
    ) AS next_id
"""
_ONE = f"SELECT {_SUMMARY}, traceback, data, attributes FROM projection_engine.dead_letters WHERE id = %s"
_NEW_LETTER = """
    INSERT INTO projection_engine.dead_letters
        (projector, ordering_key, position, event_id, event_type, data, attributes, error, traceback, attempts, state)
    VALUES (%(projector)s, %(ordering_key)s, %(position)s, %(event_id)s, %(event_type)s, convert_to(%(text)s, 'UTF8'),
            %(attributes)s, %(error)s, %(traceback)s, %(attempts)s, %(state)s) RETURNING id
"""
_FAILED_AGAIN = """
    UPDATE projection_engine.dead_letters
    SET error = %(error)s, traceback = %(traceback)s, attempts = attempts + %(counts)s::int,
        last_failed_at = now(), state = CASE WHEN state = 'discarded' THEN state ELSE %(state)s END
    WHERE id = %(id)s RETURNING id
"""
_DISCARD = """
    WITH letter AS (
        UPDATE projection_engine.dead_letters SET state = 'discarded', closed_at = now()
        WHERE id = %(id)s AND state IN ('retrying', 'dead') RETURNING id, projector, position
    ), due AS (
        UPDATE projection_engine.parked SET retry_at = now() WHERE dead_letter_id IN (SELECT id FROM letter)
    )
    INSERT INTO projection_engine.discards (projector, ordering_key, position)
    SELECT projector, %(key)s, position FROM letter WHERE position IS NOT NULL ON CONFLICT DO NOTHING
"""
_ADD_CONFLICTS = """
    INSERT INTO projection_engine.dead_letters
        (digest, data, attributes, ordering_key, event_id, event_type, error, attempts, state)
    SELECT decode(digest, 'hex'), decode(data, 'hex'), attributes, ordering_key, event_id, event_type, error, 1, 'dead'
    FROM unnest(%s::text[], %s::text[], %s::text[], %s::text[], %s::text[], %s::text[], %s::text[])
        sent (digest, data, attributes, ordering_key, event_id, event_type, error)
    ON CONFLICT (digest) DO NOTHING
"""
_DOUBTFUL_CONFLICTS = f"""
    SELECT id, data, attributes FROM projection_engine.dead_letters
    WHERE projector IS NULL AND (NOT starts_with(ordering_key, 'user:') OR {MENTIONS})
"""
_RECENT_CONFLICTS = """
    SELECT data, attributes, ordering_key FROM projection_engine.dead_letters
    WHERE projector IS NULL AND ordering_key = ANY(%s::text[]) AND first_failed_at >= %s
"""
_CONFLICTS = "SELECT count(*) FROM projection_engine.dead_letters WHERE state = 'dead' AND projector IS NULL"
_DELETE = "DELETE FROM projection_engine.dead_letters WHERE id = ANY(%s::bigint[])"
_ERASE = "DELETE FROM projection_engine.dead_letters WHERE ordering_key = ANY(%s::text[])"
_ERASE_ELSEWHERE = """
    WITH letters AS (
        UPDATE projection_engine.dead_letters SET state = 'retrying', event_id = '', data = '', attributes = NULL,
            error = 'the event was erased', traceback = ''
        WHERE position = ANY(%(at)s::bigint[]) AND ordering_key <> ALL(%(keys)s::text[]) RETURNING id
    ) UPDATE projection_engine.parked SET retry_at = now() WHERE dead_letter_id IN (TABLE letters);
    DELETE FROM projection_engine.dead_letters
    WHERE position = ANY(%(at)s::bigint[]) AND ordering_key <> ALL(%(keys)s::text[])
      AND id NOT IN (SELECT dead_letter_id FROM projection_engine.parked);
    DELETE FROM projection_engine.discards
    WHERE position = ANY(%(at)s::bigint[]) AND ordering_key <> ALL(%(keys)s::text[])
"""
_PRUNE = """
    DELETE FROM projection_engine.dead_letters
    WHERE state IN ('resolved', 'discarded') AND closed_at < now() - %s * interval '1 day'
      AND id NOT IN (SELECT dead_letter_id FROM projection_engine.parked)
"""


class DeadLetter(TypedDict):
    id: int
    kind: Literal["fold", "conflict", "message", "row"]
    state: Literal["retrying", "dead", "resolved", "discarded"]
    projector: str | None
    ordering_key: str
    position: int | None
    event_id: str
    event_type: str
    error: str
    attempts: int
    first_failed_at: datetime
    last_failed_at: datetime
    closed_at: datetime | None


class WholeDeadLetter(DeadLetter, Bytes):
    traceback: str


def _asked(service: Service, selection: Selection, states: Sequence[str]) -> dict[str, Any]:
    if selection.projector is not None and not extension_running(service, selection.projector):
        service.registry.projector(selection.projector)
    return selection.parameters() | {"states": list(states), "keys": selection.person(service.database)}


def select(
    service: Service,
    selection: Selection,
    states: Sequence[str] = ("dead",),
    limit: int | None = None,
    paging: Paging = FIRST,
) -> list[DeadLetter]:
    return service.database.records(
        f"SELECT {_SUMMARY} {_CHOSEN} {paging.sql(limit)}", _asked(service, selection, states)
    )


def count(service: Service, selection: Selection, states: Sequence[str]) -> int:
    return int(service.database.value(f"SELECT count(*) {_CHOSEN}", _asked(service, selection, states)))


def select_open(service: Service, selection: Selection, everything: bool) -> list[DeadLetter]:
    """The open letters to act on. A letter that is named by its id must exist, and may be in any state."""
    selection.check_deliberate(everything)
    for letter_id in selection.ids:
        show(service, letter_id)
    return select(service, selection, STATES if selection.ids else OPEN)


def show(service: Service, letter_id: int) -> WholeDeadLetter:
    if not (found := service.database.records(_ONE, [checked_serial("a dead letter's id", letter_id)])):
        raise NotFound(f"there is no dead letter {letter_id}; see `projections dlq list`")
    return cast(WholeDeadLetter, with_message(found[0]))


def fate(service: Service, letter: DeadLetter) -> dict[str, Any]:
    """The letter's `state` now, and the `next_id` of any other letter that parks its key.

    A letter that was resolved while it was still retrying has been deleted, and counts as resolved.
    """
    found: dict[str, Any] = service.database.records(_FATE, dict(letter))[0]
    return found


def _can_be_skipped(service: Service, letter: DeadLetter) -> bool:
    """False for a correction, which a refold applies even if it is discarded, and for a failure of no one event."""
    projector = service.registry.projectors.get(letter["projector"] or "")
    of_no_event = letter["position"] == NO_EVENT or letter["event_type"].startswith(RESERVED)
    return not (projector and ((projector.tables and of_no_event) or segments.named_in(letter["error"])))


def discard(service: Service, letter_id: int) -> WholeDeadLetter:
    """Make the projector skip this event from now on, in rebuilds too, and make the key's retry due."""
    letter = show(service, letter_id)
    if letter["state"] in OPEN and not _can_be_skipped(service, letter):
        raise Problem(
            f"dead letter {letter_id} is no event's fault, so discarding it would not help; "
            f"remove the cause and run `projections dlq retry {letter_id}`: {letter['error']}"
        )
    with service.database.transaction() as tx:
        append_lock.lock(service, tx)  # So that no merge moves the event before its discard is stored.
        for extension in extensions_of(service):
            extension.discard(service, tx, letter)
        if (name := letter["projector"]) and letter["position"]:
            checkpoints.lock_all(service, tx, name)
        if name in service.registry.projectors:
            service.wake_after(tx, retry_parked(name, delay=1))
        # A merge or a reread may have moved the event to another key since it failed.
        event = lookup.at(tx, letter["position"]) if letter["position"] else None
        tx.run(_DISCARD, {"id": letter["id"], "key": event.ordering_key if event else letter["ordering_key"]})
    if (letter := show(service, letter_id))["state"] != "discarded":
        raise Problem(f"dead letter {letter_id} is resolved: its event was applied, so there is nothing to discard")
    return letter


def record(tx: Statements, letter_id: int | None, failure: Mapping[str, Any]) -> int | None:
    """Add a failure to its letter, or create the letter. Returns its id, or None if it has been deleted."""
    asked = {"position": None, "attributes": None, "state": "dead", "counts": True, **failure, "id": letter_id}
    return cast(int | None, tx.value(_FAILED_AGAIN if letter_id else _NEW_LETTER, asked))


def add_conflicts(tx: Statements, rows: Collection[tuple[str | None, ...]]) -> None:
    if rows:
        tx.run(_ADD_CONFLICTS, arrays.columns(rows))


def count_conflicts(tx: Statements) -> int:
    return int(tx.value(_CONFLICTS))


def recent_conflicts(tx: Statements, keys: Collection[str], since: datetime) -> list[tuple[memoryview, str, str]]:
    """The data, attributes and key of each conflict that these keys have had since that time."""
    return tx.rows(_RECENT_CONFLICTS, [arrays.array(keys), since])


def doubtful_conflicts(tx: Statements, texts: list[str]) -> Iterator[list[Message]]:
    """The conflicts that may belong to a user: they contain one of these texts, or their key is not a user's."""
    return messages(tx, _DOUBTFUL_CONFLICTS, {"texts": texts})


def any_of(tx: Statements, key: str) -> bool:
    return bool(tx.value("SELECT EXISTS (SELECT FROM projection_engine.dead_letters WHERE ordering_key = %s)", [key]))


def of_keys(tx: Statements, keys: list[str]) -> list[dict[str, Any]]:
    return KEPT.records(tx, "ordering_key = ANY(%s::text[])", keys)


def of_redacted(tx: Transaction, keys: Collection[str], positions: Collection[int]) -> Iterator[KeptMessage]:
    """Lock and yield the letters of these keys or positions, other than conflicts."""
    chosen = "projector IS NOT NULL AND (ordering_key = ANY(%(keys)s::text[]) OR position = ANY(%(at)s::bigint[]))"
    return KEPT.locked(tx, chosen, {"keys": arrays.array(keys), "at": arrays.array(positions)})


def delete(tx: Statements, ids: Collection[int]) -> int:
    return int(tx.run(_DELETE, [arrays.array(ids)]).rowcount)


def erase(tx: Statements, keys: Collection[str]) -> int:
    return int(tx.run(_ERASE, [arrays.array(keys)]).rowcount)


def erase_elsewhere(tx: Statements, keys: Collection[str], positions: Collection[int]) -> None:
    """Erase the letters of these events that are stored under other keys.

    A letter on which the other key is still parked is only blanked. That key's retry then removes it.
    """
    tx.run(_ERASE_ELSEWHERE, {"keys": arrays.array(keys), "at": arrays.array(positions)})


def prune(tx: Statements, days: float) -> None:
    tx.run(_PRUNE, [days])
