"""Telling reactions which changes are news, before the rows are written.

A write has one cause: the position of its last event that is news, or HISTORY. Where that is not true of all that it
does to a key, the states that the key's rows go through are folded in memory, and handed over with their own causes.
So what is sent does not depend on where a batch ends, and the table is still written once.
"""

from bisect import bisect_left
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
from models.projection.row import Key, Row, Table
from tasks.db import rows
from tasks.db.database import Transaction
from tasks.journal import corrections, entries, merges
from tasks.projection import outbox
from tasks.projection.checkpoints import Lane
from tasks.projection.fold_watchdog import Watchdog
from tasks.projection.from_scratch import Refold
from tasks.projection.outbox import HISTORY
from tasks.runtime.extension import extensions_of
from tasks.runtime.service import Service

# Past these limits, the rest of a key's history is taken to have arrived before the rest of its news.
MOST_BYTES = 8 * 2**20  # Of the states that one write goes through.
MOST_REFOLDS = 8  # Of one key.

_Run = list[Entry]  # Events of one key that are history to the same reactions.


class _Fold(NamedTuple):
    """A state of one key's rows, to be folded from empty."""

    through: int
    cause: int
    takes: Callable[[Entry], bool]


class Causes:
    """For one write by the holder of a lane."""

    def __init__(self, service: Service, tx: Transaction, lane: Lane, watchdog: Watchdog) -> None:
        self._service, self._tx, self._lane, self._watchdog = service, tx, lane, watchdog
        self._steps: dict[tuple[Table, Key], Steps] = {}
        self._bytes = 0

    def of_fold(self, applied: Sequence[Entry], stored: State) -> None:
        """These events were folded onto the `stored` rows."""
        cause = next((self._cause(entry) for entry in reversed(applied) if not entry.history), HISTORY)
        if cause != HISTORY and len(applied) > 1 and self._watched:
            top = self._rank(cause)
            mixed = {entry.ordering_key for entry in applied if self._rank_of(entry) < top}
            self._fold_onto(stored, _by_key(entry for entry in applied if entry.ordering_key in mixed).values(), top)
        self._hand_over(cause)

    def of_refold(self, spans: Mapping[str, tuple[int, int]], unapplied: Iterable[Entry]) -> None:
        """Each key was refolded, from rows that reflect one position to another. Call this after the fold."""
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
    def _watched(self) -> dict[Table, list[int]]:
        """The projector's tables that send messages, with the positions at which their reactions were deployed."""
        found = (one.news_after(self._tx, self._lane.projector.tables) for one in extensions_of(self._service))
        return {table: positions for own in found for table, positions in own.items()}

    @cached_property
    def _bounds(self) -> list[int]:
        return sorted({HISTORY, *chain(*self._watched.values())})

    def _cause(self, entry: Entry) -> int:
        return HISTORY if entry.history or entry.position <= self._lane.history_through else entry.position

    def _rank(self, cause: int) -> int:
        """Causes of one rank are history to the same reactions. The higher the rank, the fewer those are."""
        return bisect_left(self._bounds, cause)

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
        for events in by_key:
            runs, in_order = deque(self._runs(events)), True
            while runs and (len(runs) > 1 or self._rank_of(runs[0][0]) < top):  # The write itself is the last step.
                decoded = list(driver.decode(run := runs.popleft()))
                touched = driver.touched(decoded)
                driver.apply(decoded)
                for table in self._watched:
                    for key in touched[table]:
                        self._note(table, key, stored, driver.rows[table].get(key), self._cause(run[-1]))
                if in_order and self._bytes > MOST_BYTES:
                    runs, in_order = deque(self._history_first(runs)), False
        self._watchdog.pause()

    def _folds(self, key: str, after: int, through: int, pending: _Run, moves: _Run, top: int) -> list[_Fold]:
        """What a new version makes of the events that were applied is history too."""
        parser, folds = self._service.registry.parser, list[_Fold]()
        moves = [
            one for one in moves if one.event_type == MOVED
        ]  # A key's own merge leaves it empty, or has no effect.

        def is_own(entry: Entry) -> bool:
            return not moves or parser.named_key(entry.event_type, entry.text) == key

        if self._lane.rebuild_owed:
            folds.append(_Fold(after, HISTORY, is_own))
        if moves:
            # The users were apart until the merge, and their history may never have been applied under their own keys.
            last = moves[-1].position
            earlier = self._before_a_move(key, min(last, through))
            own = {entry.position for entry in earlier if is_own(entry)}
            for part in (own, {entry.position for entry in earlier} - own):
                folds += self._in_runs([entry for entry in earlier if entry.position in part], part)
            folds.append(_Fold(min(last, through), max(map(self._cause, moves)), lambda _: True))
            pending = [entry for entry in pending if entry.position > last]
        folds += self._in_runs(pending)
        while folds and self._rank(folds[-1].cause) == top:  # The write itself stands for these.
            folds.pop()
        return folds

    def _before_a_move(self, key: str, through: int) -> _Run:
        """Without the news that was voided. Folded again, it would call for messages that were withdrawn."""
        voided = {at for at, one in corrections.of_keys(self._tx, {key: through}).items() if one.event_type is None}
        found = entries.of_key(self._tx, self._lane.projector.event_types, key, 0, through)
        return [entry for entry in found if entry.position not in voided or self._cause(entry) == HISTORY]

    def _in_runs(self, events: _Run, among: set[int] | None = None) -> Iterator[_Fold]:
        runs, through = self._runs(events), 0
        runs[MOST_REFOLDS:] = self._history_first(runs[MOST_REFOLDS:])
        for number, run in enumerate(runs):
            later = {entry.position for entry in chain(*runs[number + 1 :])}
            through = max(through, run[-1].position)
            yield _Fold(through, self._cause(run[-1]), partial(_is_among, among, later))

    def _refold(self, folds: Mapping[str, list[_Fold]]) -> None:
        """All keys' first folds together, then their second ones, and so on."""
        keys = [key for key in folds if folds[key]]
        stored = rows.load_owned(self._tx, self._watched, keys) if keys else {}
        for nth_folds in zip_longest(*(folds[key] for key in keys)):
            own = {key: fold for key, fold in zip(keys, nth_folds, strict=True) if fold}
            refold = Refold(self._service, self._lane.projector, self._watchdog, partial(_is_taken, own))
            refold.fold(self._tx, {key: fold.through for key, fold in own.items()})
            for table in self._watched:
                for key, row in refold.rows[table].items():
                    self._note(table, key, stored, row, own[table.ordering_key(key)].cause)

    def _note(self, table: Table, key: Key, stored: State, row: Row | None, cause: int) -> None:
        if row is None:
            return
        with suppress(TypeError, ValueError, OverflowError):  # A state that could not be stored calls for nothing.
            if (steps := self._steps.get((table, key))) is None:
                steps = self._steps[table, key] = Steps(table, key, stored[table].get(key), [])
            state = msgspec.json.encode(row).decode()
            if not steps.states or steps.states[-1][1] != state:
                steps.states.append((cause, state))
                self._bytes += len(state)

    def _hand_over(self, cause: int) -> None:
        if steps := [one for one in self._steps.values() if one.states]:
            for extension in extensions_of(self._service):
                extension.on_steps(self._tx, steps)
        outbox.caused_by(self._tx, cause)


def _by_key(events: Iterable[Entry]) -> dict[str, _Run]:
    found = defaultdict[str, _Run](list)
    for entry in events:
        found[entry.ordering_key].append(entry)
    return found


def _is_among(among: set[int] | None, later: set[int], entry: Entry) -> bool:
    return entry.position not in later and (among is None or entry.position in among)


def _is_taken(folds: Mapping[str, _Fold], entry: Entry) -> bool:
    return folds[entry.ordering_key].takes(entry)
