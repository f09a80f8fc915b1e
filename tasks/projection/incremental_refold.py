"""Refolds for the append, which checks a key's corrections one at a time and so refolds the key for each.

From a key's third refold on, its fold is kept in memory, and only the entries since the last refold are read.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import chain

from models.events.corrections import Correction, in_effect
from models.events.message import Entry
from models.projection.changes import Change
from models.projection.incremental import CannotKeep, IncrementalFold, RowId
from models.projection.projector import Projector
from models.projection.row import Key, Table
from tasks.db import rows
from tasks.db.database import Statements, Transaction
from tasks.journal import corrections, entries, lookup, originals
from tasks.projection import discards
from tasks.projection.fold_watchdog import Watchdog
from tasks.projection.from_scratch import Refold
from tasks.runtime.service import Service

_PLAIN_REFOLDS = 2


def _since(link: Correction) -> int:
    """The position from which a correction applies."""
    return max(link.position, link.target)


@dataclass
class _History:
    """One key's entries up to `settled`. Later entries may yet be refused, so they are read again each time."""

    settled: int = 0
    events: dict[int, Entry] = field(default_factory=dict)
    effect: dict[int, Correction] = field(default_factory=dict)
    unsettled: set[int] = field(default_factory=set)  # The positions of the events that later entries have changed.
    unsure: set[RowId] | None = None  # Rows whose last write may have been rolled back. None stands for all.

    def update(self, found: list[Entry], links: list[Correction], settled: int) -> dict[int, Entry | None]:
        """Add the entries after `self.settled`. Returns the event now in effect at each position that may differ."""
        events, earlier = {one.position: one for one in found}, [self.effect.get(one.target) for one in links]
        effect, counting = in_effect([*filter(None, earlier), *links]), {}
        for at in self.unsettled.union(events, effect):
            correction = effect.get(at) or self.effect.get(at)
            counting[at] = correction.replacement if correction else events.get(at) or self.events.get(at)
        self.events |= {at: one for at, one in events.items() if at <= settled}
        self.effect |= in_effect([*filter(None, earlier), *(one for one in links if _since(one) <= settled)])
        self.unsettled = {at for at in events if at > settled}
        self.unsettled |= {one.target for one in links if _since(one) > settled}
        self.settled = settled
        return counting


class Memory:
    """The folds that one projector keeps across the transactions of a batch. A rollback must discard them."""

    def __init__(self, service: Service, projector: Projector, rewrites: int) -> None:
        self.fold = IncrementalFold(projector, service.settings.calendar)
        self.histories: dict[str, _History] = {}
        self.refolds = Counter[str]()
        self.not_kept: set[str] = set()
        self._rewrites = rewrites

    def is_current(self, tx: Statements) -> bool:
        """False if a merge, a reread or an erasure has changed stored events meanwhile."""
        firsts = {next(iter(one.events)) for one in self.histories.values() if one.events}
        return self._rewrites == originals.rewrites(tx) and len([*lookup.identities(tx, firsts)]) == len(firsts)


class IncrementalRefold(Refold):
    """A refold that reuses `memory`. Entries up to the position `settled` can no longer be refused."""

    def __init__(self, service: Service, projector: Projector, watchdog: Watchdog, memory: Memory, settled: int):
        super().__init__(service, projector, watchdog)
        self._memory, self._settled = memory, settled
        self._kept: dict[str, int] = {}

    def fold(self, tx: Statements, through: Mapping[str, int]) -> None:
        memory = self._memory
        memory.refolds.update(through.keys())
        if often := [key for key in through if memory.refolds[key] > _PLAIN_REFOLDS and key not in memory.not_kept]:
            memory.not_kept.update(discards.of_keys(tx, self._projector, often))
            self._fold_kept(tx, {key: through[key] for key in often if key not in memory.not_kept})
        self._kept = {key: through[key] for key in often if key not in memory.not_kept}
        if others := {key: at for key, at in through.items() if key not in self._kept}:
            super().fold(tx, others)

    def _fold_kept(self, tx: Statements, through: Mapping[str, int]) -> None:
        memory, types = self._memory, self._projector.event_types or ()
        found, links = defaultdict[str, list[Entry]](list), defaultdict[str, list[Correction]](list)
        new = {key: min(at, self._settled) for key, at in through.items() if key not in memory.histories}
        memory.histories |= {key: _History(at) for key, at in new.items()}
        spans = {key: (memory.histories[key].settled, at) for key, at in through.items()}
        recent = [entry for page in entries.of_keys(tx, None, spans) for entry in page]
        for entry in chain(self._stored(tx, {key: (0, at) for key, at in new.items()}), recent):
            found[entry.ordering_key] += [entry] if entry.event_type in types else []
        earlier = corrections.of_keys(tx, new).values() if new else ()
        for link in chain(earlier, corrections.joined_at(tx, [entry.position for entry in recent])):
            links[link.ordering_key] += [link] if _since(link) <= through[link.ordering_key] else []
        # These events were applied without the memory, so it cannot know which rows a correction of them affects.
        unseen = {entry.position for entry in recent if not entry.refolds}
        for key in [key for key, own in links.items() if any(link.target in unseen for link in own)]:
            memory.histories[key].unsure = None
            memory.fold.doubt(key)
        memory.fold.before_each = self._watchdog.folding
        memory.not_kept.update(self.failures)  # Their events cannot all be read.
        for key, at in [(key, at) for key, at in through.items() if key not in self.failures]:
            try:
                counting = memory.histories[key].update(found[key], links[key], min(at, self._settled))
                for position, one in sorted(counting.items()):
                    memory.fold.put(position, one if one and one.event_type in types else None)
                if failure := memory.fold.fold(key):
                    self._failed(*failure)
                elif watermark := memory.fold.watermarks.get(key):
                    self.watermarks[key] = watermark
            except CannotKeep:
                memory.not_kept.add(key)
        self._watchdog.pause()

    def differences(self, tx: Statements, keys: Collection[str]) -> dict[str, list[Change]]:
        others = [key for key in keys if key not in self._kept]
        differing = super().differences(tx, others) if others else {}
        fold, histories = self._memory.fold, self._memory.histories
        own = [key for key in keys if key in self._kept and key not in self.failures]
        first_time = [key for key in own if histories[key].unsure is None]
        owned = rows.load_owned(tx, self._projector.tables, first_time) if first_time else {}
        suspects: dict[Table, set[Key]] = {table: set(owned.get(table, ())) for table in self._projector.tables}
        for key in own:
            for table, row_key in fold.changed.pop(key, set()).union(histories[key].unsure or ()):
                suspects[table].add(row_key)
            histories[key].unsure = set()
        for table, row_keys in suspects.items():
            stored = rows.load(tx, table, row_keys)
            for row_key in row_keys:
                if table.differs(before := stored.get(row_key), after := fold.row((table, row_key))):
                    differing.setdefault(table.ordering_key(row_key), []).append(Change(table, row_key, before, after))
        for key in differing.keys() & self._kept:
            histories[key].unsure = {(change.table, change.key) for change in differing[key]}
        return differing

    def _first_unwritable(self, tx: Transaction, key: str, reflected: int) -> int:
        if self._projector.strict:  # A strict projector refuses the whole run, whichever event is blamed.
            return self._kept.get(key) or self._through[key]
        if key in self._kept:
            super().fold(tx, {key: self._kept[key]})
        return super()._first_unwritable(tx, key, reflected)
