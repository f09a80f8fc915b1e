"""One round of a derived table, under the sink's lock: read a snapshot, call the function, and write the rows."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from models.projection.changes import Change, differences
from models.projection.derived import Derived
from models.projection.row import Key
from models.quantities import counted
from tasks.db import bisection
from tasks.db.database import Statements, Transaction
from tasks.db.errors import Unwritable
from tasks.derived import computing, failed, owed, records, sources, stages
from tasks.derived.choosing import Work
from tasks.derived.computing import Rows
from tasks.derived.stages import Stage
from tasks.projection import drift, history, outbox, rollups
from tasks.projection.outbox import HISTORY
from tasks.projection.parking import raised_at
from tasks.refold import rebuild_jobs
from tasks.runtime.service import Service
from tasks.runtime.wakeups import ADVANCED

log = logging.getLogger(__name__)

Choose = Callable[[Statements, Sequence[int]], Work]  # Picks a round's work, given the bounds for `outbox.rank`.


class Recomputation:
    def __init__(self, service: Service, derived: Derived, choose: Choose) -> None:
        self._service, self._derived = service, derived
        # For each row, what to store with its dead letter if it fails.
        self._kept_on_failure = dict[Key, Callable[[], tuple[int, list[owed.Pending]]]]()
        with service.database.transaction(snapshot=True) as tx:
            self.record = records.require(service, tx, derived)
            news_after = history.news_bounds(service, tx, derived.table) if self.record.watched else ()
            self._bounds = sorted({HISTORY, *news_after})
            self._work = choose(tx, self._bounds)
            self._failed = failed.among(tx, derived, self._work.causes)
            self._stages = self._read(tx)
        self._computed = dict[Key, list[tuple[Stage, Rows]]]()
        self._errors, self._changes = dict[Key, BaseException](), list[Change]()
        self._mended = 0

    def _read(self, tx: Statements) -> dict[Key, list[Stage]]:
        derived, work = self._derived, self._work
        for key, one in self._failed.items():
            work.add([key], one.cause)
        state = sources.load(tx, derived, work.causes)
        if not self.record.watched:
            return stages.current_only(derived, state, work.causes)
        timelines, found = stages.Timelines(tx, derived, state, work, self._bounds), {}
        for key, cause in (pair for pair in work.causes.items() if pair[0] not in timelines.beyond_horizon):
            start, missed = (
                self._claim_entries(key, timelines),
                self._failed[key].entries if key in self._failed else [],
            )
            found[key] = timelines.stages(key, cause, start, missed)
            self._kept_on_failure[key] = partial(timelines.kept_on_failure, key, start, missed)
        return found

    def _claim_entries(self, key: Key, timelines: stages.Timelines) -> int | None:
        """Adds all the row's entries to this round. Returns the cause of any earlier change without recorded states."""
        own, recorded = self._work.entries.setdefault(key, []), timelines.of_source(key)
        ids = {one.id for one in recorded}
        own[:] = [one for one in own if one.id not in ids]
        causes = [one.cause for one in own] + ([self._failed[key].cause] if key in self._failed else [])
        own += recorded
        return max(causes, default=None if self.record.filled else HISTORY)

    def run(self) -> set[Key]:
        """Returns the source keys that were handled: none if an erasure, a pause or a deploy interrupted the round."""
        service, derived = self._service, self._derived
        self._mend_rollups()
        self._compute()
        with service.database.transaction() as tx:
            if records.require(service, tx, derived, lock=True).epoch != self.record.epoch:
                return set()
            stored = computing.stored(tx, derived, list(self._computed))
            self._computed = {key: self._computed[key] for key in stored}
            self._settle(tx)
            self._write_all(tx, stored)
            self._record_failures(tx)
            self._advance_fills(tx)
            service.wake_after(tx, ADVANCED)
        return {*self._computed, *self._errors}

    def _mend_rollups(self) -> None:
        """At the start of a whole rebuild, repairs the table's rollups, as a projector's rebuild does."""
        if any(one.rebuild_id and one.is_whole_table and not one.after for one in self._work.fills):
            self._mended = rollups.mend_all(self._service, self._derived)

    def _compute(self) -> None:
        """Runs the function. An intermediate state on which it fails is skipped."""
        errors = {key: one.error for key, one in self._failed.items() if key not in self._work.fresh_tries}
        asked = {key: [stage.inputs for stage in own] for key, own in self._stages.items()}
        found = computing.compute(self._service, self._derived, asked, self._service.database.keep_alive, errors)
        for key, answers in found.items():
            own, last = self._stages[key], answers[-1]
            if not isinstance(last, BaseException) and len(own) == 1:
                self._computed[key] = [(own[0], last)]
            elif not isinstance(last, BaseException):
                self._computed[key] = [(at, one) for at, one in zip(own, answers, strict=True) if isinstance(one, dict)]
            elif own[-1].inputs[0]:
                self._errors[key] = last
            else:  # The error is from an earlier crash, and the source row has since been deleted.
                self._computed[key] = [(own[-1], {})]

    def _settle(self, tx: Transaction) -> None:
        """Settles the round's entries. Source rows that the round did not reach stay queued, or are queued now."""
        work, left = self._work, self._work.causes.keys() - self._computed.keys() - self._errors.keys()
        done = [entry for key, own in work.entries.items() if key not in left for entry in own]
        owed.settle(tx, self._derived.name, [*done, *work.done], work.reached)
        covered = {key for key in left if any(one.cause >= work.causes[key] for one in work.entries.get(key, ()))}
        owed.add(tx, self._derived, {key: work.causes[key] for key in left - covered})

    def _write_all(self, tx: Transaction, stored: dict[Key, Rows]) -> None:
        def write(source_keys: Sequence[Key]) -> None:
            self._changes += self._write(tx, source_keys, stored)

        def differs(old: Rows, new: Rows) -> bool:
            return old.keys() != new.keys() or any(map(self._derived.table.differs, map(old.get, new), new.values()))

        differing = [key for key, own in self._computed.items() if len(own) > 1 or differs(stored[key], own[0][1])]
        refused = [key for key, _ in bisection.culprits(tx, differing, write, Unwritable)]
        for key in refused:  # An intermediate state may be what PostgreSQL refused, so retry with only the last.
            del self._computed[key][:-1]
        self._errors.update(bisection.culprits(tx, refused, write, Unwritable))

    def _write(self, tx: Transaction, source_keys: Sequence[Key], stored: dict[Key, Rows]) -> list[Change]:
        """Writes once for each run of stages whose causes have the same rank. Starting states get separate writes."""
        table, written, bounds = self._derived.table, list[Change](), self._bounds
        staged = [
            (stage.order, outbox.rank(bounds, stage.cause), stage.cause, key, wanted)
            for key in source_keys
            for stage, wanted in self._computed[key]
        ]
        present = dict[Key, Rows]()
        for _, group in groupby(sorted(staged, key=lambda one: one[:2]), lambda one: (one[1], bool(one[0]))):
            run = list(group)
            targets = {key: wanted for *_, key, wanted in run}
            before = {own: row for key in targets for own, row in present.get(key, stored[key]).items()}
            after = {own: row for wanted in targets.values() for own, row in wanted.items()}
            if changes := list(differences({table: before}, {table: after}, exact=True)):
                outbox.caused_by(tx, max(one[2] for one in run))
                outbox.store(self._service, tx, changes)
                written += changes
            present |= targets
        return written

    def _record_failures(self, tx: Transaction) -> None:
        failed.resolve(
            tx, map(self._failed.__getitem__, self._failed.keys() & self._computed.keys() - self._errors.keys())
        )
        for key, error in self._errors.items():
            last, earlier = self._stages[key][-1], self._failed.get(key)
            cause, entries = self._kept_on_failure[key]() if self.record.watched else (last.cause, [])
            self._derived.conceal(error, last.inputs)  # The function may have put a personal value in any column.
            failed.record(tx, self._derived, key, last.inputs[0], error, cause, entries, earlier)
        if new := [error for key, error in self._errors.items() if key not in self._failed]:
            name, how = self._derived.name, f"{counted(len(new), 'row')}{raised_at(new[0])}"
            log.error("%s failed on %s; see `projections dlq list --projector %s`", name, how, name)
            self._service.wake_after(tx, *self._service.registry.after_dead_letter)

    def _advance_fills(self, tx: Transaction) -> None:
        name, width = self._derived.name, len(self._derived.source.key)
        stale = self._errors.keys() - {key for key, one in self._failed.items() if one.discarded}
        for entry, found in self._work.fills.items():
            ended, own = entry not in self._work.reached, set(found)
            if entry.rebuild_id:
                changed = self._mended + sum(change.key[:width] in own for change in self._changes)
                counts = {"keys": len(own), "failed": len(own & stale), "changed": changed}
                if not rebuild_jobs.advance(tx, entry.rebuild_id, counts, ended=ended):
                    owed.drop_fill(tx, name, entry.rebuild_id)
            if ended and entry.is_whole_table:
                # A fill finds keys by their rows. A failed key may have no rows left, as after a delete with the
                # trigger off.
                owed.add(tx, self._derived, dict.fromkeys(failed.without_a_source(tx, self._derived), HISTORY))
                drift.clear(tx, name)
                if not entry.rebuild_id:
                    records.update(tx, name, filled=True)
