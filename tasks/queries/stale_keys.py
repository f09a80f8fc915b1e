"""Which ordering keys' rows in one table may lack a change that is already in the journal."""

from collections.abc import Collection

from models.events.envelope import by_type_name
from models.projection.derived import Derived
from models.projection.group import deciding_types
from models.projection.projector import Projector
from models.projection.row import Table
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.derived import failed, owed
from tasks.projection import checkpoints, lane_state
from tasks.runtime.service import Service

Stale = dict[str, bool]  # Each key, and whether it is stuck, so that a short wait will not help.


def among(service: Service, tx: Statements, table: Table, keys: Collection[str]) -> Stale:
    """The stale keys among `keys`. `tx` must be one snapshot, and the table and all its inputs must have owners."""
    if not keys:
        return {}
    if isinstance(maker := service.registry.maker(table), Projector):
        return _unapplied(service, tx, maker, table, keys)
    found = among(service, tx, maker.source, keys)
    if isinstance(maker, Derived):
        for looked_up in maker.inputs[1:]:
            pairs = _lookups(tx, maker.source, looked_up, keys)
            others = {other for _, other in pairs}
            behind = _owed(tx, maker, others) | among(service, tx, looked_up, others)
            found = {key: behind[other] for key, other in pairs if other in behind} | found
        stuck = failed.ordering_keys(tx, [maker.name]).intersection(keys)
        found = dict.fromkeys(stuck, True) | _owed(tx, maker, keys) | found
    return found


def _unapplied(service: Service, tx: Statements, projector: Projector, table: Table, keys: Collection[str]) -> Stale:
    if not (lanes := checkpoints.read(service, tx, [projector])):
        return dict.fromkeys(keys, True)
    first, positions, found = lanes[0], [lane.position for lane in lanes], Stale()
    if min(positions) < first.head:
        types = list(by_type_name(deciding_types(projector, [table])))
        found = dict.fromkeys(lane_state.behind_among(tx, types, positions, keys), bool(first.paused))
    return found | dict.fromkeys(first.parked.intersection(keys), True)


def _owed(tx: Statements, derived: Derived, keys: Collection[str]) -> Stale:
    return dict.fromkeys(dict(owed.holding(tx, keys)).get(derived.name, ()), False)


def _lookups(tx: Statements, source: Table, looked_up: Table, keys: Collection[str]) -> list[tuple[str, str]]:
    """Pairs of one of the keys and a key whose rows it looks up."""
    own, other = f'"{source.owner}"', f'"{looked_up.owner}"'
    sql = f'SELECT DISTINCT {own}, {other} FROM "{source.name}" WHERE {own} = ANY(%s::text[]) AND {other} IS NOT NULL'
    found = tx.rows(sql, [arrays.array(source.owners_in(keys))])
    return [(source.prefix + first, looked_up.prefix + second) for first, second in found]
