"""Telling reactions which changes are news and which are history, before the rows are written.

A write declares one cause: the position of its last event that is news, or HISTORY. If a key's events in the write are
a mix of news and history, the states that its rows pass through are folded in memory, and are handed to the reactions
with their own causes. So the messages do not depend on where a batch ends, and the table is written once.

A rollup's states are computed from the states of its source. But a row that several keys share also depends on the
order of their events. A batch that feeds such a row, or a rollup of a derived table, therefore makes a separate write
for each run of history or news.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, groupby, zip_longest
from typing import NamedTuple

import msgspec

from models.events.corrections import MOVED
from models.events.message import Entry
from models.projection.changes import State, Steps
from models.projection.driver import Driver
from models.projection.rollup import Rollup
from models.projection.row import Key, Row, Table
from tasks.db import rows
from tasks.db.database import Statements, Transaction
from tasks.journal import aliases, corrections, entries, merges
from tasks.projection import moments, outbox, rollup_states, rollups
from tasks.projection.checkpoints import Lane
from tasks.projection.fold_watchdog import Watchdog
from tasks.projection.from_scratch import Refold
from tasks.projection.moments import Moment, Part, Refolded
from tasks.projection.outbox import HISTORY
from tasks.projection.rollup_states import EditSeries
from tasks.runtime.extension import extensions_of
from tasks.runtime.service import Service

# Past these limits, the rest of a key's history is taken to have arrived before the rest of its news.
MOST_BYTES = 8 * 2**20  # The most bytes of intermediate states in one write.
MOST_REFOLDS = 8  # The most intermediate refolds of one key.
MOST_WRITES = 100  # The most writes in one batch, which then ends.

_Run = list[Entry]  # Events of one key that are history to the same reactions.


class _Fold(NamedTuple):
    """Describes one intermediate state of a key's rows, which is to be folded from empty."""

    through: int
    cause: int
    takes: Callable[[Entry], bool]
    part: Part | None = None


def news_bounds(service: Service, tx: Statements, table: Table) -> list[int]:
    """For each notify on the table or downstream of it, the position up to which every event is history."""
    return sorted(chain(*_notified(service, tx, service.registry.downstream(table)).values()))


def _notified(service: Service, tx: Statements, tables: Sequence[Table]) -> dict[Table, list[int]]:
    return {table: own for one in extensions_of(service) for table, own in one.news_after(tx, tables).items()}


class Causes:
    """Works out and declares the causes of one write. The caller holds the lane."""

    def __init__(self, service: Service, tx: Transaction, lane: Lane, watchdog: Watchdog) -> None:
        self._service, self._tx, self._lane, self._watchdog = service, tx, lane, watchdog
        self._steps: dict[tuple[Table, Key], Steps] = {}
        self._bytes = 0

    def in_writes(self, events: Sequence[Entry]) -> Sequence[Sequence[Entry]]:
        """Split a batch's events into the parts that must be written one after the other."""
        is_shared = len(events) > 1 and any(
            self._needs_order(one) and self._is_watched(one) for one in self._downstream
        )
        return self._runs(events) if is_shared else [events]

    def _needs_order(self, table: Table) -> bool:
        """Whether the table's states depend on the order of several rows' changes, and so cannot be computed here."""
        registry = self._service.registry
        return not table.is_owned or (
            table.name in registry.rollups and registry.writer(table).name in registry.derived
        )

    def of_fold(self, applied: Sequence[Entry], stored: State) -> None:
        """Declare the causes for events that were folded onto the `stored` rows."""
        cause = next((self._cause(entry) for entry in reversed(applied) if not entry.history), HISTORY)
        if cause != HISTORY and len(applied) > 1 and self._watched:
            top = self._rank(cause)
            mixed = {entry.ordering_key for entry in applied if self._rank_of(entry) < top}
            self._fold_onto(stored, _by_key(entry for entry in applied if entry.ordering_key in mixed).values(), top)
        self._hand_over(cause)

    def of_refold(self, spans: Mapping[str, tuple[int, int]], unapplied: Iterable[Entry]) -> None:
        """Declare the causes for a refold, after its fold. `spans` has each key's old and new position."""
        pending = _by_key(entry for entry in unapplied if entry.ordering_key in spans)
        # A merge moves events at once, so a refold sees its effect even before the lane has reached it.
        moves = _by_key(merges.unapplied(self._tx, {key: after for key, (after, _) in spans.items()}))
        # Even a merge that is history may move news that has yet to be sent.
        moved = (max(spans[key][1], own[-1].position) for key, own in moves.items())
        cause = max([HISTORY, *moved, *map(self._cause, chain(*pending.values()))])
        if cause != HISTORY and self._watched:
            top = self._rank(cause)
            self._refold({key: self._folds(key, *span, pending[key], moves[key], top) for key, span in spans.items()})
        self._hand_over(cause)

    @cached_property
    def _downstream(self) -> list[Table]:
        return [table for own in self._lane.projector.tables for table in self._service.registry.downstream(own)]

    @cached_property
    def _notified(self) -> dict[Table, list[int]]:
        """The tables that send messages, with the positions at which their reactions were deployed."""
        return _notified(self._service, self._tx, self._downstream)

    def _is_watched(self, table: Table) -> bool:
        """Whether a notify depends on the table, directly or through other tables."""
        return any(one in self._notified for one in self._service.registry.downstream(table))

    @cached_property
    def _watched(self) -> list[Table]:
        return list(filter(self._is_watched, self._lane.projector.tables))

    @cached_property
    def _rollups(self) -> list[Rollup]:
        return rollup_states.leading_to(self._service, self._watched, self._notified)

    @cached_property
    def _bounds(self) -> list[int]:
        return sorted({HISTORY, *chain(*self._notified.values())})

    def _cause(self, entry: Entry) -> int:
        return HISTORY if entry.history or entry.position <= self._lane.history_through else entry.position

    def _rank(self, cause: int) -> int:
        return outbox.rank(self._bounds, cause)

    def _rank_of(self, entry: Entry) -> int:
        return self._rank(self._cause(entry))

    def _runs(self, own: Iterable[Entry]) -> list[_Run]:
        return [list(run) for _, run in groupby(own, self._rank_of)]

    def _history_first(self, runs: Iterable[_Run]) -> list[_Run]:
        return self._runs(sorted(chain(*runs), key=self._rank_of))

    def _fold_onto(self, stored: State, by_key: Iterable[_Run], top: int) -> None:
        driver = Driver(self._lane.projector, self._service.settings.calendar, lambda *_: None, self._watchdog.folding)
        for table, own in driver.rows.items():
            own.stored = stored[table]
        passed = list[Moment]()
        for events in by_key:
            runs, in_order = deque(self._runs(events)), True
            while runs and (len(runs) > 1 or self._rank_of(runs[0][0]) < top):  # The write itself is the last step.
                decoded = list(driver.decode(run := runs.popleft()))
                touched = driver.touched(decoded)
                driver.apply(decoded)
                for table in self._watched:
                    for key in touched[table]:
                        self._note(table, key, stored[table], driver.rows[table].get(key), self._cause(run[-1]))
                if self._rollups:
                    edits = {one: {key: driver.rows[one].get(key) for key in touched[one]} for one in self._watched}
                    passed.append(Moment.of(self._cause(run[-1]), edits))
                if in_order and self._bytes > MOST_BYTES:
                    runs, in_order = deque(self._history_first(runs)), False
        self._watchdog.pause()
        self._follow(stored, passed)

    def _folds(self, key: str, after: int, through: int, pending: _Run, moves: _Run, top: int) -> list[_Fold]:
        """The states to fold for one key. If a rebuild is owed, the new code's past rows count as history."""
        parser, folds = self._service.registry.parser, list[_Fold]()
        # A key's own merge leaves it empty, or has no effect.
        moves = [one for one in moves if one.event_type == MOVED]
        own_keys = {key, *(merges.joined(self._tx, key, after) if moves else ())}

        def is_own(entry: Entry) -> bool:
            return not moves or parser.named_key(entry.event_type, entry.text) in own_keys

        if self._lane.rebuild_owed:
            folds.append(_Fold(after, HISTORY, is_own, "past"))
        if moves:
            # The users were apart until the merge, and their history may never have been applied under their own keys.
            last = moves[-1].position
            earlier = self._before_a_move(key, min(last, through))
            own = {entry.position for entry in earlier if is_own(entry)}
            gained = {entry.position for entry in earlier} - own
            folds += (one._replace(part="own") for one in self._in_runs(earlier, own))
            folds += (one._replace(part="gained") for one in self._in_runs(earlier, gained))
            folds.append(_Fold(min(last, through), max(map(self._cause, moves)), lambda _: True))
            pending = [entry for entry in pending if entry.position > last]
        folds += self._in_runs(pending)
        while folds and self._rank(folds[-1].cause) == top:  # The write itself stands for these.
            folds.pop()
        return folds

    def _before_a_move(self, key: str, through: int) -> _Run:
        """The key's events up to a merge, less voided news, which would bring back messages that were withdrawn."""
        voided = {at for at, one in corrections.of_keys(self._tx, {key: through}).items() if one.event_type is None}
        found = entries.of_key(self._tx, self._lane.projector.event_types, key, 0, through)
        return [entry for entry in found if entry.position not in voided or self._cause(entry) == HISTORY]

    def _in_runs(self, events: _Run, among: set[int] | None = None) -> Iterator[_Fold]:
        runs, through = self._runs(one for one in events if among is None or one.position in among), 0
        runs[MOST_REFOLDS:] = self._history_first(runs[MOST_REFOLDS:])
        for number, run in enumerate(runs):
            later = {entry.position for entry in chain(*runs[number + 1 :])}
            through = max(through, run[-1].position)
            yield _Fold(through, self._cause(run[-1]), partial(_is_among, among, later))

    def _refold(self, folds: Mapping[str, list[_Fold]]) -> None:
        """Fold and note the intermediate states: the first state of every key together, then the second, and so on."""
        keys = [key for key in folds if folds[key]]
        stored = rows.load_owned(self._tx, self._watched, keys) if keys else {}
        refolded = list[Refolded]()
        for nth_folds in zip_longest(*(folds[key] for key in keys)):
            own = {key: fold for key, fold in zip(keys, nth_folds, strict=True) if fold}
            refold = Refold(self._service, self._lane.projector, self._watchdog, partial(_is_taken, own))
            refold.fold(self._tx, {key: fold.through for key, fold in own.items()})
            for table in self._watched:
                for key, row in refold.rows[table].items():
                    self._note(table, key, stored[table], row, own[table.ordering_key(key)].cause)
            if self._rollups:
                state = {table: refold.rows[table] for table in self._watched}
                by_owner = moments.by_owner(state, own, {})
                refolded += (Refolded(key, one.through, one.cause, one.part, by_owner[key]) for key, one in own.items())
        if refolded:
            # Another lane may delete a merged user's rows.
            rollups.lock_for_writing(self._service, self._tx, self._rollups[0])
            former = rows.load_owned(self._tx, self._watched, into := aliases.merged_into(self._tx, keys))
            stored = {table: stored[table] | former[table] for table in self._watched}
            self._follow(stored, moments.of_refolds(stored, refolded, into))

    def _follow(self, stored: State, passed: Iterable[Moment]) -> None:
        """Note the states of the rollups, after each run of moments that are history to the same reactions."""
        runs = [list(run) for _, run in groupby(passed, lambda one: self._rank(one.cause))]
        causes = [max(one.cause for one in run) for run in runs]
        sources = {
            table: EditSeries(stored[table], [dict(chain(*(one.edits[table].items() for one in run))) for run in runs])
            for table in (self._watched if runs else ())
        }
        for table, course in rollup_states.follow(self._service, self._tx, self._rollups, sources).items():
            for cause, edit in zip(causes, course.edits, strict=True):
                for key, row in edit.items():
                    self._note(table, key, course.stored, row, cause)

    def _note(self, table: Table, key: Key, stored: Mapping[Key, Row], row: Row | None, cause: int) -> None:
        if row is None:
            return
        with suppress(TypeError, ValueError, OverflowError):  # A state that cannot be stored sends no message.
            if (steps := self._steps.get((table, key))) is None:
                steps = self._steps[table, key] = Steps(table, key, stored.get(key), [])
            state = msgspec.json.encode(row).decode()
            if not steps.states or steps.states[-1][1] != state:
                steps.states.append((cause, state))
                self._bytes += len(state)

    def _hand_over(self, cause: int) -> None:
        outbox.caused_by(self._tx, cause)
        if steps := [one for one in self._steps.values() if one.states]:
            for extension in extensions_of(self._service):
                extension.on_steps(self._tx, steps)


def _by_key(events: Iterable[Entry]) -> dict[str, _Run]:
    found = defaultdict[str, _Run](list)
    for entry in events:
        found[entry.ordering_key].append(entry)
    return found


def _is_among(among: set[int] | None, later: set[int], entry: Entry) -> bool:
    return entry.position not in later and (among is None or entry.position in among)


def _is_taken(folds: Mapping[str, _Fold], entry: Entry) -> bool:
    return folds[entry.ordering_key].takes(entry)
