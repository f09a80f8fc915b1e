"""Comparing a derived table with its function's results for the current rows. This writes and locks nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from models.projection.changes import Change, State, differences
from models.projection.derived import Derived
from models.projection.row import Key
from tasks.db.database import Statements
from tasks.derived import computing, failed, keys, owed, sources
from tasks.derived.sources import Span
from tasks.projection.parking import Failure
from tasks.runtime.service import Service

SPAN_ROWS = 5000


@dataclass
class Checked:
    """How many source rows were checked, and the differences and failures by source key."""

    count: int = 0
    changes: dict[Key, list[Change]] = field(default_factory=dict)
    failures: dict[Key, Failure] = field(default_factory=dict)


def pages(tx: Statements, derived: Derived, span: Span) -> Iterator[list[Key]]:
    while found := sources.page(tx, derived, span, SPAN_ROWS + 1):
        yield keys.decode(derived.source, found)
        if len(found) <= SPAN_ROWS:
            return
        span = replace(span, after=found[-1])


def compare(service: Service, tx: Statements, derived: Derived, source_keys: list[Key]) -> Checked:
    """Checks these source rows in the snapshot `tx`. Rows that still await recomputation are not reported."""
    state, checked = sources.load(tx, derived, source_keys), Checked(len(source_keys))
    unchecked = {key: [derived.inputs_of(state[derived.source].get(key), state)] for key in source_keys}
    discarded = {key for key, one in failed.among(tx, derived, unchecked).items() if one.discarded}
    while unchecked:
        answers = computing.compute(service, derived, unchecked, tx.keep_alive)
        for key, stored in computing.stored(tx, derived, list(answers)).items():
            del unchecked[key]
            (answer,) = answers[key]
            if isinstance(answer, BaseException) and key not in discarded:
                checked.failures[key] = Failure.of(derived.source.ordering_key(key), 0, answer)
            # A discarded row may have no stored rows because PostgreSQL refuses them. That is no difference.
            elif answer != stored and (stored or key not in discarded):
                wanted = answer if isinstance(answer, dict) else {}
                checked.changes[key] = list(differences({derived.table: stored}, {derived.table: wanted}))
    for key in _owed(tx, derived, state, [*checked.changes]):
        del checked.changes[key]
    return checked


def _owed(tx: Statements, derived: Derived, state: State, source_keys: list[Key]) -> list[Key]:
    if not source_keys:
        return []
    places = {key: sources.places(derived, state, key) for key in source_keys}
    pending = owed.by_place(tx, derived, {place for own in places.values() for place in own})
    return [key for key, own in places.items() if any(place in pending for place in own)]
