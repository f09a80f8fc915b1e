"""Computes a table, and every table that it is built on, in memory."""

from collections.abc import Sequence

from models.errors import BadDeclaration
from models.events.calendar import Calendar
from models.events.envelope import Event
from models.events.parsed import Parsed
from models.projection import lineage
from models.projection.changes import Change, State
from models.projection.derived import Derived
from models.projection.lineage import Maker
from models.projection.live import Live
from models.projection.projector import Projector
from models.projection.rollup import Rollup
from models.projection.row import Key, Row, Table
from models.testing.in_memory import Tables, as_stored, check_storable


def projectors_of(maker: Maker) -> list[Projector]:
    """The projectors behind a table. Strict projectors come first, since no other sees an event that they refuse."""
    if isinstance(maker, Live):
        raise TypeError(f"{maker.name} is live, so it keeps no rows; test it with updates({maker.name}, events)")
    if not isinstance(maker, Projector | Rollup | Derived):
        raise TypeError(f"pass a projector, a rollup or a function under @derived, not a {type(maker).__name__}")
    found = [one for one in lineage.upstream([maker]) if isinstance(one, Projector)]
    if idle := [one.name for one in found if not one.folds]:
        raise BadDeclaration(f"{idle[0]} has no fold; put @{idle[0]}.on above each")
    return sorted(found, key=lambda one: not one.strict)


def handled_by(maker: Maker) -> set[type[Event]]:
    return {kind for projector in projectors_of(maker) for kind in projector.folds}


class Chain:
    def __init__(self, maker: Maker, arrivals: Sequence[Parsed], calendar: Calendar) -> None:
        self._calendar, self._built = calendar, [one for one in lineage.upstream([maker]) if one.inputs]
        self.folded = dict[Projector, Tables]()
        for projector in projectors_of(maker):
            refused = self.refused
            self.folded[projector] = Tables(projector, [one for one in arrivals if id(one) not in refused], calendar)

    @property
    def refused(self) -> dict[int, str]:
        return {event: reason for tables in self.folded.values() for event, reason in tables.refused.items()}

    def arrive(self, parsed: Parsed) -> None:
        for tables in self.folded.values():
            tables.arrive(parsed)
            if id(parsed) in tables.refused:
                break

    @property
    def state(self) -> State:
        state = {table: rows for tables in self.folded.values() for table, rows in tables.state.items()}
        for maker in self._built:
            if isinstance(maker, Rollup):
                state[maker.table] = maker.rows_of(state[maker.source].values())
            elif isinstance(maker, Derived):
                state[maker.table] = self._derived(maker, state)
        return state

    def _derived(self, derived: Derived, state: State) -> dict[Key, Row]:
        found = dict[Key, Row]()
        for source in state[derived.source].values():
            try:
                rows = derived.rows_of(inputs := derived.inputs_of(source, state), self._calendar)
                found |= {key: _stored(derived.table, key, row) for key, row in rows.items()}
            except Exception as error:
                error.add_note(f"{derived.name} would make a dead letter of {source}")
                raise
            if derived.rows_of(inputs, self._calendar) != rows:
                raise AssertionError(
                    f"{derived.function.__name__} gives other rows each time for {source}; "
                    "it must not use the clock, random numbers or a variable outside its rows"
                )
        return found


def _stored(table: Table, key: Key, row: Row) -> Row:
    check_storable(Change(table, key, None, row))
    return as_stored(table, row)
