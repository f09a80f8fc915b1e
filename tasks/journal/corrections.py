"""The voids and amendments in the journal, each joined to the event that it names."""

from collections.abc import Collection, Mapping

from models.events.corrections import Correction, in_effect
from models.events.envelope import RESERVED
from models.events.parsed import Parsed
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.journal import lookup
from tasks.journal.stored_text import ESCAPED, unescaped

_AWAITED = "SELECT target_id FROM projection_engine.corrections WHERE target IS NULL AND target_id = ANY(%s::text[])"
_ANY_WAITING = "SELECT EXISTS (SELECT FROM projection_engine.corrections WHERE target IS NULL)"
_ADD = """
    INSERT INTO projection_engine.corrections (position, ordering_key, target_id, stamp, event_type, target)
    SELECT * FROM unnest(%s::bigint[], %s::text[], %s::text[], %s::text[], %s::text[], %s::bigint[])
"""
_ARRIVED = """
    UPDATE projection_engine.corrections SET target = arrived.at
    FROM unnest(%s::bigint[], %s::text[]) arrived (at, id) WHERE target IS NULL AND target_id = arrived.id
"""
_FORGET = "DELETE FROM projection_engine.corrections WHERE position = ANY(%s::bigint[])"
# One applies only to an event of its own key that is no correction.
_APPLYING = f"""
    SELECT own.ordering_key, target, stamp, own.event_type,
           CASE WHEN own.event_type IS NULL THEN ''
                ELSE (SELECT {ESCAPED} FROM projection_engine.journal WHERE position = own.position) END
    FROM {{}} own WHERE coalesce((
        SELECT ordering_key = own.ordering_key AND NOT starts_with(event_type, '{RESERVED}')
        FROM projection_engine.journal WHERE position = target
    ), EXISTS (
        SELECT FROM projection_engine.segments WHERE ordering_key = own.ordering_key
          AND target BETWEEN first + 0 AND last AND target - first = ANY(offsets)
    ))
"""
_OF_KEYS = _APPLYING.format("""(
    SELECT found.* FROM unnest(%s::text[], %s::bigint[]) wanted (key, through), LATERAL (
        SELECT * FROM projection_engine.corrections
        WHERE ordering_key = key AND position + 0 <= through AND target + 0 <= through OFFSET 0
    ) found
)""")
_OF_TARGETS = _APPLYING.format("(SELECT * FROM projection_engine.corrections WHERE target = ANY(%s::bigint[]))")
_TARGETS = "SELECT target FROM projection_engine.corrections WHERE position = ANY(%s::bigint[]) AND target IS NOT NULL"
_NAMING = "SELECT position FROM projection_engine.corrections WHERE target = %s ORDER BY stamp"


def awaited(tx: Statements, event_ids: Collection[str]) -> set[str]:
    """Those of the events that an earlier correction names."""
    return set(tx.values(_AWAITED, [arrays.array(event_ids)]))


def any_waiting(tx: Statements) -> bool:
    return bool(tx.value(_ANY_WAITING))


def record(tx: Transaction, events: Mapping[int, Parsed]) -> None:
    """By position, once they are in the journal: the corrections among them, and the events that others wait for."""
    tx.run(_ARRIVED, [arrays.array(events), arrays.array(one.event.event_id for one in events.values())])
    own = [(at, one.ordering_key, one.target_id, one.event.time_stamp, one.amended_type) for at, one in events.items()]
    if own := [row for row in own if row[2] is not None]:
        targets = {one.event_id: one.position for one in lookup.identities_of(tx, {str(row[2]) for row in own})}
        tx.run(_ADD, arrays.columns((*row, targets.get(str(row[2]))) for row in own))


def forget(tx: Transaction, positions: Collection[int]) -> None:
    tx.run(_FORGET, [arrays.array(positions)])


def of_keys(tx: Statements, through: Mapping[str, int]) -> dict[int, Correction]:
    """Those in effect once each key's events have been read up to its position, by the position of their target."""
    return _in_effect(tx, _OF_KEYS, [arrays.array(through), arrays.array(through.values())])


def of_events(tx: Statements, positions: Collection[int]) -> dict[int, Correction]:
    return _in_effect(tx, _OF_TARGETS, [arrays.array(positions)])


def _in_effect(tx: Statements, sql: str, parameters: list[str]) -> dict[int, Correction]:
    found = tx.rows(sql, parameters)
    return in_effect(Correction(key, at, stamp, kind, unescaped(text)) for key, at, stamp, kind, text in found)


def targets_of(tx: Statements, positions: Collection[int]) -> list[int]:
    return tx.values(_TARGETS, [arrays.array(positions)]) if positions else []


def naming(tx: Statements, position: int) -> list[int]:
    """The positions of all that name this event, whether or not they apply, the earliest first."""
    return tx.values(_NAMING, [position])
