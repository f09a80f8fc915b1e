"""The one primitive behind rebuild, verify and replay: fold keys from empty, and compare with the stored rows.

The long part needs no lock. Only a key that differs is looked at again under its lane's lock, with the events that
arrived meanwhile, so there are no false alarms, and readers see each key either before or after.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime

from models.folding import Change
from models.keys import lane_of, slot_of
from models.projector import Projector
from tasks import arrays, checkpoints, parking, rows, time_marks, tombstones
from tasks.checkpoints import Lane
from tasks.database import Statements, Transaction
from tasks.errors import Problem
from tasks.parking import Failure
from tasks.refolding import Refolding
from tasks.service import Service
from tasks.watch import Watch, idle_limit

_CHECKPOINTS = "SELECT position FROM projection_engine.checkpoints WHERE projector = %s ORDER BY lane"
# A key whose failing event lies within its rows' own history cannot be folded even as far as it stands.
_PARKED = """
    SELECT parked.ordering_key, CASE WHEN letter.position > parked.position THEN parked.position END
    FROM projection_engine.parked JOIN projection_engine.dead_letters letter ON letter.id = dead_letter_id
    WHERE parked.projector = %s AND parked.ordering_key = ANY(%s::text[])
"""


@dataclass
class Outcome:
    keys: int = 0
    changes: list[Change] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # Parked by an earlier refold; only a retry helps these.


def lane_positions(tx: Statements, projector: Projector, keys: Collection[str]) -> dict[str, int]:
    if not (lanes := tx.values(_CHECKPOINTS, [projector.name])):
        raise Problem(f"the database does not know the projector {projector.name} yet; run `projections migrate`")
    return {key: lanes[lane_of(key, len(lanes))] for key in keys}


def positions(tx: Statements, projector: Projector, keys: Collection[str]) -> dict[str, int]:
    """How far each key's rows reflect the journal. A key whose refold has failed is left out."""
    known = lane_positions(tx, projector, keys) | dict(tx.rows(_PARKED, [projector.name, arrays.array(keys)]))
    return {key: position for key, position in known.items() if position is not None}


@contextmanager
def locked(service: Service, projector: Projector, key: str, watch: Watch) -> Iterator[tuple[Transaction, Lane]]:
    with service.database.transaction(idle=idle_limit(projector)) as tx, watch.holding(tx):
        lane = checkpoints.lock(service, tx, projector, slot_of(key))
        if lane.shut_out:
            raise checkpoints.ShutOut(lane.shut_out)
        yield tx, lane


def refold(
    service: Service, tx: Statements, projector: Projector, keys: Collection[str], watch: Watch, *, mend: bool
) -> Outcome:
    """`tx` reads the journal. With `mend`, differences are written, and a key that fails keeps its rows and parks."""
    with service.database.transaction(snapshot=True) as snapshot:
        began: datetime = snapshot.value("SELECT now()")
        checkpoints.check_may_write(service, snapshot, projector)
        through = positions(snapshot, projector, keys)
        stored = rows.load_owned(snapshot, projector.tables, through)
    refolding = Refolding(service, projector, watch)
    refolding.fold(tx, through)
    outcome = Outcome(len(through), skipped=[key for key in keys if key not in through])
    doubtful = {
        key for key in through if key in refolding.failures or stored.get(key, {}) != refolding.states.get(key, {})
    }
    while doubtful:
        with locked(service, projector, next(iter(doubtful)), watch) as (held, lane):
            own = set(filter(lane.holds, doubtful))
            doubtful -= own
            _settle(service, held, lane, refolding, own - tombstones.erased(held, own, began), outcome, mend)
    return outcome


def _settle(
    service: Service, tx: Transaction, lane: Lane, refolding: Refolding, keys: set[str], outcome: Outcome, mend: bool
) -> None:
    through = positions(tx, lane.projector, keys)
    refolding.fold(tx, through)
    if mend:
        outcome.changes += refolding.store(tx, through)
        time_marks.forget(tx, lane.projector, through)
    else:
        outcome.changes += [change for own in refolding.compare(tx, through).values() for change in own]
    failures = [refolding.failures[key] for key in through if key in refolding.failures]
    outcome.failures += failures
    if mend and failures:
        parking.park(service, tx, lane, [(failure, through[failure.ordering_key]) for failure in failures])
        lane.move(tx, lane.position)
