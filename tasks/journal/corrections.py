"""The table of corrections, which links each void or amendment in the journal to its target.

A correction names its target by a pair of ordering key and event id. It *waits* until such an event is stored.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from models.events.corrections import AMENDED, VOIDED, Correction, in_effect
from models.events.devices import may_correct
from models.events.envelope import RESERVED
from models.events.parsed import Parsed
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.journal import lookup
from tasks.journal.stored_text import ESCAPED, unescaped

_WAITS = "target IS NULL AND number = 0"
_AWAITED = f"SELECT target_id FROM projection_engine.corrections WHERE {_WAITS} AND target_id = ANY(%s::text[])"
_ANY_WAITING = f"SELECT EXISTS (SELECT FROM projection_engine.corrections WHERE {_WAITS})"
_WAITING = f"""
    SELECT position, ordering_key, target_id, CASE WHEN event_type IS NULL THEN '{VOIDED}' ELSE '{AMENDED}' END,
           device_mark
    FROM projection_engine.corrections own WHERE {_WAITS} AND
"""
_OVERDUE = """NOT noticed AND now() - %s * interval '1 second' >= (
    SELECT received_at FROM projection_engine.journal WHERE position = own.position
) LIMIT %s
"""
_SET_NOTICED = "UPDATE projection_engine.corrections SET noticed = true WHERE position = ANY(%s::bigint[])"
_ADD = """
    INSERT INTO projection_engine.corrections (position, ordering_key, target_id, stamp, event_type, device_mark)
    SELECT * FROM unnest(%s::bigint[], %s::text[], %s::text[], %s::text[], %s::text[], %s::text[])
"""
_UNDER_KEYS = """
    FROM unnest(%s::text[], %s::text[]) wanted (key, id), LATERAL (
        SELECT * FROM projection_engine.corrections WHERE ordering_key = key AND target_id = id OFFSET 0
    ) own
"""
_LINKS = f"SELECT position, key, id, device_mark, target {_UNDER_KEYS} ORDER BY position, number"
_VOIDS = f"""
    SELECT id, (SELECT {ESCAPED} FROM projection_engine.journal WHERE position = own.position)
    {_UNDER_KEYS} WHERE event_type IS NULL AND number = 0 AND device_mark IS NULL
"""
_RELINK = """
    DELETE FROM projection_engine.corrections WHERE position = ANY(%(positions)s::bigint[]) AND number > 0;
    INSERT INTO projection_engine.corrections
        (position, number, target, ordering_key, target_id, stamp, event_type, device_mark)
    SELECT at, links.number, links.target, ordering_key, target_id, stamp, event_type, device_mark
    FROM unnest(%(positions)s::bigint[], %(numbers)s::int[], %(targets)s::bigint[]) links (at, number, target),
        LATERAL (SELECT * FROM projection_engine.corrections WHERE position = at AND number = 0 OFFSET 0) own
    ON CONFLICT (position, number) DO UPDATE SET target = excluded.target, noticed = false
"""
_REKEY = """
    UPDATE projection_engine.corrections SET ordering_key = new
    FROM unnest(%s::bigint[], %s::text[]) moves (at, new) WHERE position = at RETURNING new, target_id
"""
_NAMED_BY = "SELECT ordering_key, target_id FROM projection_engine.corrections WHERE position = ANY(%s::bigint[])"
_FORGET = "DELETE FROM projection_engine.corrections WHERE position = ANY(%s::bigint[])"
# A correction applies only to an event of its own key, and never to another correction.
_APPLYING = f"""
    SELECT own.position, own.ordering_key, target, stamp, own.event_type, device_mark IS NOT NULL,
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
_JOINED_AT = _APPLYING.format("""(
    SELECT * FROM projection_engine.corrections WHERE position = ANY(%s::bigint[])
    UNION SELECT * FROM projection_engine.corrections WHERE target = ANY(%s::bigint[])
)""")
_JOINS = "SELECT position, target FROM projection_engine.corrections WHERE position = ANY(%s::bigint[])"
_AMENDED_TYPES = """
    SELECT DISTINCT target, event_type FROM projection_engine.corrections
    WHERE target = ANY(%s::bigint[]) AND event_type IS NOT NULL
"""
_TARGETS = "SELECT target FROM projection_engine.corrections WHERE position = ANY(%s::bigint[]) AND target IS NOT NULL"
_NAMING = "SELECT position FROM projection_engine.corrections WHERE target = %s ORDER BY stamp"


class Waiting(NamedTuple):
    """A correction that is linked to no event."""

    position: int
    ordering_key: str
    target_id: str
    event_type: str  # The correction's type, not the target's.
    device_mark: str | None


def awaited(tx: Statements, event_ids: Collection[str]) -> set[str]:
    """The ids, among these, that a waiting correction names."""
    return set(tx.values(_AWAITED, [arrays.array(event_ids)]))


def any_waiting(tx: Statements) -> bool:
    return bool(tx.value(_ANY_WAITING))


def _waiting(tx: Statements, condition: str, *parameters: object) -> list[Waiting]:
    return list(map(Waiting._make, tx.rows(f"{_WAITING} {condition}", parameters)))


def waiting_at(tx: Statements, positions: Collection[int]) -> list[Waiting]:
    return _waiting(tx, "position = ANY(%s::bigint[])", arrays.array(positions))


def waiting_for(tx: Statements, target_ids: Collection[str]) -> list[Waiting]:
    return _waiting(tx, "target_id = ANY(%s::text[])", arrays.array(target_ids))


def unnoticed(tx: Statements, target_ids: Collection[str]) -> list[Waiting]:
    """The corrections that wait for these ids, and have had no notice."""
    return _waiting(tx, "NOT noticed AND target_id = ANY(%s::text[]) ORDER BY position", arrays.array(target_ids))


def overdue(tx: Statements, seconds: float, limit: int) -> list[Waiting]:
    """The corrections that have waited for at least `seconds`, and have had no notice."""
    return _waiting(tx, _OVERDUE, seconds, limit)


def set_noticed(tx: Transaction, positions: Collection[int]) -> None:
    if positions:
        tx.run(_SET_NOTICED, [arrays.array(positions)])


def record(tx: Transaction, events: Mapping[int, Parsed]) -> None:
    """Record the corrections among these stored events, and link the corrections that name any of the events."""
    if own := [
        (at, one.ordering_key, one.target_id, one.event.time_stamp, one.amended_type, one.device_mark)
        for at, one in events.items()
        if one.target_id is not None
    ]:
        tx.run(_ADD, arrays.columns(own))
    link(tx, {(one.ordering_key, one.target_id or one.event.event_id) for one in events.values()})


def link(tx: Transaction, pairs: Collection[tuple[str, str]]) -> None:
    """Link the corrections that name these pairs of key and id to the events that have them now."""
    linked, named, rows = defaultdict(list), defaultdict(list), list[tuple[int, int, int | None]]()
    for position, key, target_id, mark, target in tx.rows(_LINKS, arrays.columns(pairs)) if pairs else ():
        linked[position, mark, (key, target_id)].append(target)
    for event in sorted(lookup.identities_under(tx, {pair for *_, pair in linked})):
        if not event.event_type.startswith(RESERVED):
            named[event.ordering_key, event.event_id].append(event)
    for (position, mark, pair), found in linked.items():
        targets: list[int | None] = [one.position for one in named[pair] if may_correct(mark, one.event_type)]
        if found != (right := targets or [None]):
            rows += [(position, number, target) for number, target in enumerate(right)]
    if rows:
        tx.run(_RELINK, dict(zip(("positions", "numbers", "targets"), arrays.columns(rows), strict=True)))


def rekey(tx: Transaction, keys: Mapping[int, str]) -> set[tuple[str, str]]:
    """Give the corrections at these positions their new keys. Returns the pairs of key and id that they now name."""
    return set(tx.rows(_REKEY, [arrays.array(keys), arrays.array(keys.values())]))


def named_by(tx: Statements, positions: Collection[int]) -> set[tuple[str, str]]:
    """The pairs of key and id that the corrections at these positions name."""
    return set(tx.rows(_NAMED_BY, [arrays.array(positions)]))


def under_keys(tx: Statements, pairs: Collection[tuple[str, str]]) -> dict[int, tuple[str, str]]:
    """The corrections that name these pairs of key and id: maps each correction's position to its pair."""
    found = tx.rows(_LINKS, arrays.columns(pairs)) if pairs else ()
    return {position: (key, target_id) for position, key, target_id, *_ in found}


def voids_naming(tx: Statements, pairs: Collection[tuple[str, str]]) -> list[tuple[str, str]]:
    """The target's id and the text of each void that names one of these pairs, unless a device sent the void."""
    found = tx.rows(_VOIDS, arrays.columns(pairs)) if pairs else ()
    return [(target_id, unescaped(text)) for target_id, text in found]


def forget(tx: Transaction, positions: Collection[int]) -> None:
    tx.run(_FORGET, [arrays.array(positions)])


def of_keys(tx: Statements, through: Mapping[str, int]) -> dict[int, Correction]:
    """The corrections in effect when each key is read up to its position in `through`, by their target's position."""
    return in_effect(_read(tx, _OF_KEYS, [arrays.array(through), arrays.array(through.values())]))


def of_events(tx: Statements, positions: Collection[int]) -> dict[int, Correction]:
    """The corrections in effect for the events at these positions, by their target's position."""
    return in_effect(_read(tx, _OF_TARGETS, [arrays.array(positions)]))


def joined_at(tx: Statements, positions: Collection[int]) -> list[Correction]:
    """The corrections that are at these positions or apply to an event there, including overruled corrections."""
    return _read(tx, _JOINED_AT, [arrays.array(positions)] * 2)


def _read(tx: Statements, sql: str, parameters: list[str]) -> list[Correction]:
    found = tx.rows(sql, parameters)
    return [Correction(key, to, stamp, kind, unescaped(text), own, at) for at, key, to, stamp, kind, own, text in found]


def types_touched(tx: Statements, positions: Collection[int]) -> dict[int, set[str]]:
    """Maps each position to the types that its event was sent with or amended to.

    The position of a correction maps to the types of its target.
    """
    joins = tx.rows(_JOINS, [arrays.array(positions)])
    targets, types = {target for _, target in joins if target}, defaultdict(set)
    for event in lookup.identities(tx, targets, placeholders=True):
        types[event.position].add(event.event_type)
    for target, event_type in tx.rows(_AMENDED_TYPES, [arrays.array(targets.union(positions))]):
        types[target].add(event_type)
    for position, target in joins:
        types[position] |= types[target]
    return types


def targets_of(tx: Statements, positions: Collection[int]) -> list[int]:
    return tx.values(_TARGETS, [arrays.array(positions)]) if positions else []


def naming(tx: Statements, position: int) -> list[int]:
    """The positions of all corrections of this event, in the order in which they occurred."""
    return tx.values(_NAMING, [position])
