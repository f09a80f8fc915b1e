"""Comparing a derived table with what its function makes of the present rows. It writes nothing and takes no lock."""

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
    """By source key."""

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
    """`tx` is a snapshot. A row that is owed in it is left out, as an event is that a lane has not reached."""
    state, checked = sources.load(tx, derived, source_keys), Checked(len(source_keys))
    asked = {key: [derived.inputs_of(state[derived.source].get(key), state)] for key in source_keys}
    discarded = {key for key, one in failed.among(tx, derived, asked).items() if one.discarded}
    while asked:
        answers = computing.compute(service, derived, asked, tx.keep_alive)
        for key, stored in computing.stored(tx, derived, list(answers)).items():
            del asked[key]
            (answer,) = answers[key]
            if isinstance(answer, BaseException) and key not in discarded:
                checked.failures[key] = Failure.of(derived.source.ordering_key(key), 0, answer)
            elif answer != stored and (stored or key not in discarded):  # PostgreSQL may be what refuses its rows.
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
