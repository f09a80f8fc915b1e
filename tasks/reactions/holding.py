"""Holding back a message that may still be withdrawn, because its row does not yet reflect every event.

A timer waits for its key's unapplied or parked events and outdated derived rows. If it depends on other keys' rows, it
waits for their unapplied events too. Any message waits for an unfilled or drifted rollup, and for a half-applied merge
that could affect it.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from models.events.keys import user_key
from models.projection.derived import Derived
from models.projection.projector import Projector
from models.projection.reactions import Notify
from models.projection.row import Table
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.derived import failed, owed
from tasks.journal import survey
from tasks.projection import checkpoints, rollups
from tasks.reactions.outbox import Declared
from tasks.runtime.service import Service

_PARKED = "a parked key, whose events {0} has not applied; see `projections dlq list --projector {0}`"
_BACKLOG = "events that {0} has yet to apply; see `projections status`"
_MERGE = "a merge that {0} has yet to apply; see `projections status`"
_UNFILLED = "the rollup {0}, whose numbers may be wrong; see `projections status`"
_OWED = "rows that {0} has yet to recompute; see `projections status`"
_FAILED = "a row on which {0} has failed; see `projections dlq list --projector {0}`"
_HAS_STATES = """EXISTS (
    SELECT FROM projection_engine.row_states "State" WHERE "State".reaction = planned.reaction
        AND "State".ordering_key = planned.ordering_key
)"""
# Only events that arrived before a timer fell due hold it, so that steady traffic cannot hold it for ever.
_DUE_AT = "greatest(due_at, retry_at)"
# The same limit for merges, with a margin: a slightly later merge can still keep a message from being withdrawn.
_MERGED_BY = f"{_DUE_AT} + interval '5 seconds'"  # Less than the lag at which health is degraded.


class _Hold(NamedTuple):
    condition: str  # SQL over a row of `planned`.
    cause: str
    parameters: dict[str, Any] = {}


class Holds(NamedTuple):
    why: str  # SQL for a row of `planned`: what it waits for, in words, or NULL.
    parameters: dict[str, Any]


def holds(service: Service, tx: Statements, reaction: Declared) -> Holds:
    """Call this before planning, so that every event that the holds count as applied has also been planned."""
    cases, parameters = ["WHEN until <= now() THEN NULL::text"], dict[str, Any]()
    for at, hold in enumerate(_holds(service, tx, reaction.source) if isinstance(reaction, Notify) else ()):
        cases.append(re.sub(r"%\((\w+)\)s", rf"%(\1_{at})s", f"WHEN {hold.condition} THEN %(cause)s"))
        parameters |= {f"{name}_{at}": value for name, value in (hold.parameters | {"cause": hold.cause}).items()}
    return Holds(f"CASE {' '.join(cases)} END", parameters)


def _holds(service: Service, tx: Statements, source: Table) -> Iterator[_Hold]:
    registry = service.registry
    makers = registry.upstream(source)
    if names := [one.name for one in makers if one.name in registry.rollups]:
        yield from (_Hold("true", _UNFILLED.format(name)) for name in rollups.unfilled(service, tx) if name in names)
    used = {source, *(table for maker in makers for table in maker.inputs)}
    for projector in (one for one in makers if isinstance(one, Projector)):
        between = used & {table for own in projector.tables for table in registry.downstream(own)}
        yield from _for_projector(tx, projector, source, between)
    for derived in (one for one in makers if isinstance(one, Derived)):
        yield from _for_derived(derived, source, used.intersection(registry.downstream(derived.table)))


def _for_derived(derived: Derived, source: Table, between: set[Table]) -> Iterator[_Hold]:
    """`between` is as in `_for_projector`. The conditions run after planning, so an unplanned state also holds."""
    name, before_due = derived.name, f'input >= 0 AND "Owed".since <= {_DUE_AT}'
    if all(table.is_owned and table.prefix == source.prefix for table in between):
        own = f'("Owed".ordering_key = planned.ordering_key OR (input > 0 AND {before_due}))'
        yield _Hold(f"at IS NOT NULL AND ({owed.exists(name, own)} OR {_HAS_STATES})", _OWED.format(name))
        yield _Hold(f"at IS NOT NULL AND {failed.exists(name, 'planned.ordering_key')}", _FAILED.format(name))
    else:  # A group may count a merged user's rows under both ids, until the rows of both have been recomputed.
        key = '"Owed".ordering_key'
        # The surviving or unmerged user has later changes too, which must not hold messages for ever.
        start = f"""CASE WHEN {survey.is_merged(key)} THEN '-infinity' ELSE "Owed".since - interval '1 minute' END"""
        moved = survey.has_merge(key, start, _MERGED_BY)
        yield _Hold(owed.exists(name, f"(({before_due}) OR {moved})"), _OWED.format(name))


def _for_projector(tx: Statements, projector: Projector, source: Table, between: set[Table]) -> Iterator[_Hold]:
    """`between` has the tables through which the projector's events reach `source`, including both ends."""
    # Read the checkpoints first, since a lane that parks a key also moves past its event.
    progress = survey.unapplied_by(projector.event_types, checkpoints.of_lanes(tx, projector) or [0])
    parked = {"parked": arrays.array(checkpoints.parked_keys(tx, projector))}
    for_merge, for_parked, for_backlog = (cause.format(projector.name) for cause in (_MERGE, _PARKED, _BACKLOG))
    if any(table.prefix == source.prefix for table in between.intersection(projector.tables)):
        yield _Hold(survey.is_merged("planned.ordering_key"), for_merge)  # The merge may be undone.
        yield _Hold("at IS NOT NULL AND ordering_key = ANY(%(parked)s::text[])", for_parked, parked)
        yield _Hold(
            f"at IS NOT NULL AND {survey.has_unapplied('planned.ordering_key', _DUE_AT)}", for_backlog, progress
        )
    if projector.owns(user_key("")) and not all(table.is_owned for table in between):
        # Until both users' lanes have applied a merge, a group may count one person's rows twice, or not at all.
        yield _Hold(survey.has_unapplied_merge(_MERGED_BY), for_merge, progress)
        merged = f"EXISTS (SELECT FROM unnest(%(parked)s::text[]) parked WHERE {survey.is_merged('parked')})"
        yield _Hold(merged, for_parked, parked)
    if any(not table.is_owned or table.prefix != source.prefix for table in between):
        yield _Hold(f"at IS NOT NULL AND {survey.has_any_unapplied(_DUE_AT)}", for_backlog, progress)
