"""Keeping history apart from news (events that may send messages) along a chain that ends in a notify.

One recomputation can cover many changes. If some are history and some are news, the derived rows are written once for
each run of either kind, from the states that the entries recorded. Each such write is a stage. So the tables further
down the chain see the true cause of each change.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import chain, groupby
from typing import Any

import msgspec

from models.projection.changes import State
from models.projection.derived import Derived, Inputs
from models.projection.row import Key, Row
from tasks.db.database import Statements
from tasks.derived import owed, sources
from tasks.derived.choosing import Work
from tasks.derived.owed import SOURCE, Pending, Place
from tasks.projection.outbox import HISTORY, rank


class Stage(msgspec.Struct, gc=False):
    order: tuple[Any, ...]  # Sorts the stages of all rows. It is empty for a starting state.
    cause: int
    inputs: Inputs


def _time_of(entry: Pending) -> tuple[datetime, int]:
    return entry.since, entry.id


class Timelines:
    """The entries that are pending for some source rows, and for the rows that they look up, in one snapshot."""

    def __init__(self, tx: Statements, derived: Derived, state: State, work: Work, bounds: list[int]) -> None:
        self._tx, self._derived, self._state, self._bounds = tx, derived, state, bounds
        places = {place for key in work.causes for place in sources.places(derived, state, key)}
        self._pending = owed.by_place(tx, derived, places, states_through=work.horizon)
        self._earlier = dict[Key, Inputs]()
        self.beyond_horizon = set[Key]()  # Source rows that have no change up to the horizon.
        for key in work.causes:
            if any(one.id > work.horizon for one in self.of_source(key)):
                self._rewind_to_horizon(key, work)
        in_order = sorted(chain(*self._pending.values()), key=_time_of)
        self._run_starts = [_time_of(next(run)) for _, run in groupby(in_order, lambda one: rank(bounds, one.cause))]

    def _run_of(self, entry: Pending) -> tuple[int, int]:
        """The entry's run. A change of another rank in any row ends a run, since a rollup may sum the rows."""
        return bisect_right(self._run_starts, _time_of(entry)), rank(self._bounds, entry.cause)

    def _rewind_to_horizon(self, key: Key, work: Work) -> None:
        """Uses the row's state at the horizon, so that its later changes do not overtake those of other rows."""
        place, first = (SOURCE, key), self.of_source(key)[0]
        own = self._pending[place] = [one for one in self.of_source(key) if one.id <= work.horizon]
        if not (own or key in work.entries):
            self.beyond_horizon.add(key)
            return
        # The entries up to the horizon may have no states, as when they are older than the notify.
        entry, side = (own[-1], 1) if own else (owed.with_states(self._tx, self._derived.name, first), 0)
        with suppress(msgspec.ValidationError, ValueError):
            self._earlier[key] = self._inputs(key, {place: self._states(place, entry)[side]})

    def of_source(self, key: Key) -> list[Pending]:
        """The source row's own entries, which its recomputation settles."""
        return self._pending.get((SOURCE, key), [])

    def kept_on_failure(self, key: Key, start: int | None, missed: Sequence[Pending]) -> tuple[int, list[Pending]]:
        """The `start` for the row's next try, and the first and last entry of each run of its changes."""
        _, *lookups = sources.places(self._derived, self._state, key)
        causes = [one.cause for place in lookups for one in self._pending.get(place, ())]
        runs = groupby([*missed, *self.of_source(key)], lambda one: rank(self._bounds, one.cause))
        ends = [one for _, run in runs if (own := list(run)) for one in dict.fromkeys([own[0], own[-1]])]
        return max([start or HISTORY, *causes]), ends

    def stages(self, key: Key, cause: int, start: int | None, missed: Sequence[Pending]) -> list[Stage]:
        """The stages to write for one source row, ending with its current state.

        `start` is given if the stored rows may not match the state before the changes; it is the cause of that state.
        `missed` are the source row's changes from while the function was failing on it.
        """
        source = self._state[self._derived.source].get(key)
        present = self._earlier.get(key) or self._derived.inputs_of(source, self._state)
        changes = [
            (place, one)
            for place in sources.places(self._derived, self._state, key)
            for one in self._pending.get(place, ())
        ]
        changes += [((SOURCE, key), one) for one in missed]
        changes.sort(key=lambda change: _time_of(change[1]))
        runs = [list(run) for _, run in groupby(changes, lambda change: self._run_of(change[1]))]
        if not runs:
            return [Stage((), cause, present)]
        marks = [(_time_of(run[-1][1]), max(one.cause for _, one in run)) for run in runs]
        order, last = marks[-1]
        earlier = list[Stage]()
        if len(runs) > 1 or (start is not None and rank(self._bounds, start) != rank(self._bounds, last)):
            with suppress(msgspec.ValidationError, ValueError):  # The states may predate a change of the row class.
                rows = {place: self._states(place, one)[0] for place, one in reversed(changes)}
                earlier += [] if start is None else [Stage((), start, self._inputs(key, rows))]
                for run, mark in zip(runs[:-1], marks, strict=False):
                    rows |= {place: self._states(place, one)[1] for place, one in run}
                    earlier.append(Stage(*mark, self._inputs(key, rows)))
        known = [*(own for _, own in marks), *(stage.cause for stage in earlier)]
        is_explained = rank(self._bounds, cause) <= rank(self._bounds, max(known))
        return [*earlier, Stage(order, last if is_explained else cause, present)]

    def _states(self, place: Place, entry: Pending) -> list[Row | None]:
        table, sides = self._derived.inputs[place[0]], msgspec.json.decode(entry.states or "", type=list[msgspec.Raw])
        return [None if text == "null" else table.row_from_json(text) for text in (str(one, "utf-8") for one in sides)]

    def _inputs(self, key: Key, rows: Mapping[Place, Row | None]) -> Inputs:
        """The function's inputs, with `rows` replacing the current rows. An older source row may look up others."""
        derived = self._derived
        present = self._state[derived.source].get(key)
        if (source := rows.get((SOURCE, key), present)) is None:
            return derived.inputs_of(None, {})
        is_alike = present and all(one.key_of(source) == one.key_of(present) for one in derived.lookups)
        state = self._state if is_alike else sources.looked_up(self._tx, derived, [source])
        found = zip(derived.lookups, derived.inputs_of(source, state)[1:], strict=True)
        return [source, *(rows.get((number, one.key_of(source)), row) for number, (one, row) in enumerate(found, 1))]


def current_only(derived: Derived, state: State, causes: Mapping[Key, int]) -> dict[Key, list[Stage]]:
    """The stages for a table that no notify depends on: only the current state of each row."""
    found = state[derived.source]
    return {key: [Stage((), cause, derived.inputs_of(found.get(key), state))] for key, cause in causes.items()}
