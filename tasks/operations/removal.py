"""Deleting what the engine and its extensions hold on keys that have tombstones. Every step is safe to repeat.

Keys are erased in rounds, and the keys of a round share each search of the journal. Within a round, any step that takes
a lock works in small chunks.
"""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from time import monotonic

from models.errors import Invalid
from models.events.envelope import RESERVED
from models.events.keys import user_of
from models.projection.changes import differences
from models.quantities import counted
from tasks.audit import blanking
from tasks.db import bisection, rows
from tasks.db.arguments import checked_id
from tasks.db.arrays import chunks
from tasks.db.database import Transaction
from tasks.db.errors import Busy, Outage, Problem, TooSlow, Unwritable
from tasks.derived import failed, owed
from tasks.derived import records as derived
from tasks.inbox import of_a_key as inbox
from tasks.ingest import quarantine
from tasks.journal import append_lock, archive, browsing, entries, gaps, merges, strays, tombstones, writing
from tasks.journal.segments import DAMAGED
from tasks.projection import checkpoints, dead_letters, outbox, parked_keys, projector_state
from tasks.refold import journal_checks, rebuild_jobs
from tasks.runtime.extension import extensions_of
from tasks.runtime.service import Service
from tasks.runtime.wakeups import APPENDED, rows_changed

log = logging.getLogger(__name__)

ROUND = 2000  # Keys.
_CHUNK = 200  # Keys.
_CHUNK_SECONDS = 0.2  # The target time for deleting a chunk's rows, during which lanes wait.
_VERSIONS_AT_ONCE = 1000  # Under the append lock.
_AGGREGATE_ID = re.compile(r'"aggregate_id"\s*:\s*("(?:[^"\\]|\\.)*+"|-?[0-9]+)')
_AGGREGATE_VERSION = re.compile(r'"aggregate_version"\s*:\s*"?([1-9][0-9]{0,8})\b')


@dataclass
class Removal:
    """One run of deletions. It goes on past keys that fail, until failures have used up `failure_seconds`."""

    service: Service
    failure_seconds: float
    counts: Counter[str] = field(default_factory=lambda: Counter(events=0, rows=0, dead_letters=0, rejected=0))
    warnings: list[str] = field(default_factory=list)
    failures: list[Exception] = field(default_factory=list)  # One for each key that failed. They may quote its id.

    def run(self, keys: Sequence[str]) -> None:
        for _, of_a_kind in groupby(sorted(keys, key=_kind), _kind):
            for some in chunks([*of_a_kind], ROUND):
                self._isolate(some, self._round, lambda error: not isinstance(error, Outage))

    def _isolate(
        self, keys: Sequence[str], step: Callable[[Sequence[str]], None], is_blamed: Callable[[Exception], bool]
    ) -> None:
        def attempt(some: Sequence[str]) -> None:
            started = monotonic()
            try:
                step(some)
            except Exception:
                self.failure_seconds -= monotonic() - started
                raise

        for _, error in bisection.failing(() if self._has_given_up else keys, attempt, is_blamed):
            self.failures.append(error)
            if self._has_given_up:
                return

    @property
    def _has_given_up(self) -> bool:
        return bool(self.failures) and self.failure_seconds <= 0

    def _round(self, keys: Sequence[str]) -> None:
        """Erase some keys of one kind.

        Events are deleted before rows. A lane that has already read the events holds its lock until it has written
        their rows, and a later batch finds no events.
        """
        service, before = self.service, self.counts.total()
        self.counts["events"] += inbox.erase(service, set(keys))
        unsearched = _claim_strays(service, keys)
        _note_former_keys(service, keys)
        for extension in extensions_of(service):
            extension.before_erasure(service, keys)
        if unreadable := _forget_gaps(service, keys):
            events = counted(len(unreadable), "event")
            self.warnings.append(
                f"{events} could not be read before being erased, the first at position {unreadable[0]}"
            )
            log.warning("erasing a user: %s", self.warnings[-1])
        blanking.forget_events(service.database, keys)
        for some in chunks(keys, _CHUNK):
            if positions := browsing.positions_of(service.database, some, 0, entries.head(service.database)):
                dead_letters.erase_elsewhere(service.database, some, positions)
            self.counts["events"] += writing.delete_keys(service.database, some)
        if keys := self._without_rows(keys):
            self.counts.update(_forget_messages(service, keys))
        # A repeat that finds nothing must not restart the deletes in BigQuery and elsewhere, or it never succeeds.
        finished = tombstones.finished(service.database, keys) if self.counts.total() == before else set()
        if keys := [key for key in keys if key not in finished]:
            _forget_the_rest(service, keys)
        self.warnings += [one for one in unsearched if one not in self.warnings]

    def _without_rows(self, keys: Sequence[str]) -> list[str]:
        """Delete the keys' rows, in chunks that adapt to the time taken. Returns the keys that have no rows left."""
        done, size = list[str](), _CHUNK // 10

        def delete(some: Sequence[str]) -> None:
            for projector in projector_state.of_all(self.service.database).values():
                self.counts["rows"] += _forget_rows(self.service, some, projector)
            self.counts["rows"] += _forget_derived_rows(self.service, some)
            done.extend(some)

        while keys:
            started = monotonic()
            self._isolate(keys[:size], delete, _may_be_about_one_key)
            is_quick = monotonic() - started < _CHUNK_SECONDS
            keys, size = keys[size:], min(2 * size, _CHUNK) if is_quick else max(size // 2, 1)
        return done


def _kind(key: str) -> str:
    return key.partition(":")[0]


def _ids(keys: Sequence[str]) -> list[str]:
    return [key.partition(":")[2] for key in keys]


def _may_be_about_one_key(error: Exception) -> bool:
    return isinstance(error, Busy | TooSlow) or not isinstance(error, Outage)


def without_ids(keys: Collection[str], error: Exception) -> str:
    """The error's text without the keys' ids, for logs and Celery's results, which outlast the erasure."""
    text = str(error).partition(". ")[0] if isinstance(error, Unwritable) else str(error)
    for quoted in sorted((one for one in _ids([*keys]) if one in text), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(quoted)}(?!\w)", "(the user)", text)
    return text


def _claim_strays(service: Service, keys: Sequence[str]) -> list[str]:
    """Move the users' strays under their own keys. Returns a warning for each segment that could not be searched."""
    damaged = dict[int, str]()
    by_key = strays.of_keys(service.database, service.registry.parser.owners, keys, damaged.__setitem__)
    for key, found in by_key.items():
        with service.database.transaction() as tx:
            append_lock.lock(service, tx)
            if min(found) <= archive.through(tx):  # A lane could miss events that leave the archive during its read.
                checkpoints.lock_every_projector(service, tx)
            tombstones.reopen(tx, key)
            strays.move(tx, found, key)
    advice = "another key's events could not be searched; erase again when they can"
    return [f"{advice}: {cause}" for cause in sorted(set(damaged.values()))]


def _note_former_keys(service: Service, keys: Sequence[str]) -> None:
    """Record whom each key was once merged into. Those users' rows show the key's events until they are refolded."""

    def others(own: Sequence[str]) -> set[str]:
        reached = merges.plan(service.database, service.registry.parser, own).before.keys() - set(own)
        return reached - tombstones.erased(service.database, reached)

    for key in {key for key, _ in merges.ids_under(service.database, keys)} if others(keys) else ():
        tombstones.add_former_keys(service.database, key, others([key]))


def _forget_gaps(service: Service, keys: Sequence[str]) -> list[int]:
    """Erase the keys' aggregate versions, since an aggregate's id can name its user.

    Only the events say which aggregates are a user's. Returns the positions of the events that cannot be decoded.
    """
    unreadable, spans = [], dict.fromkeys(keys, (0, entries.head(service.database)))
    for page in entries.of_keys(service.database, None, spans, placeholders=True):
        versions = list[gaps.Version]()
        unreadable += [one.position for one in page if one.event_type == DAMAGED]
        for entry in (one for one in page if not one.event_type.startswith(RESERVED)):
            try:
                versions += gaps.versions_of([service.registry.parser.codec.envelope(entry.event_type, entry.text)])
            except Invalid:
                versions += _salvaged_version(entry.text)
                unreadable.append(entry.position)
        _erase_versions(service, versions)
    if unreadable:
        _erase_versions(service, journal_checks.unreadable_versions(service, len(unreadable)))
    return unreadable


def _erase_versions(service: Service, versions: list[gaps.Version]) -> None:
    for some in chunks(versions, _VERSIONS_AT_ONCE):
        with service.database.transaction() as tx:
            append_lock.lock(service, tx)
            gaps.erase(tx, some)


def _salvaged_version(text: str) -> Iterator[gaps.Version]:
    with suppress(ValueError, Problem):
        if (aggregate := _AGGREGATE_ID.search(text)) and (version := _AGGREGATE_VERSION.search(text)):
            yield checked_id("it", json.loads(aggregate[1])), int(version[1])


def _forget_rows(service: Service, keys: Sequence[str], projector: projector_state.State) -> int:
    with service.database.transaction() as tx:
        checkpoints.lock_all(service, tx, projector.name)
        tx.limit_lock_waits(service.timing.erasure_lock_wait)
        parked_keys.erase(tx, projector.name, keys)
        return sum(_delete_rows(service, tx, keys, *table) for table in projector.tables_of(keys[0]).items())


def _forget_derived_rows(service: Service, keys: Sequence[str]) -> int:
    """Delete the keys' derived rows directly, because a derived table may be paused or no longer declared."""
    with service.database.transaction() as tx:
        for name in derived.of_all(tx):
            derived.interrupt(tx, name)
        tx.limit_lock_waits(service.timing.erasure_lock_wait)
        owners = derived.owners_of(tx, keys[0])
        count = sum(_delete_rows(service, tx, keys, table, column) for table, column in owners.items())
        owed.erase(tx, keys, owners)
        failed.erase(tx, keys)
        return count


def _delete_rows(service: Service, tx: Transaction, keys: Sequence[str], name: str, column: str) -> int:
    """Delete the keys' rows from one table.

    Extensions erase a user by id. For any other kind of key, they learn of each deleted row through the outbox.
    """
    known, owners = [table for table in service.registry.tables if table.name == name], _ids(keys)
    try:
        stored = rows.load_owned(tx, known if user_of(keys[0]) is None else (), keys)
        outbox.store(service, tx, deleted := list(differences(stored, {})))
        service.wake_after(tx, rows_changed(json.dumps({name: [[one] for one in owners]})))
        for extension in extensions_of(service):
            extension.before_rows_erased(service, tx, name, keys)
        owned = f'FROM "{name}" WHERE "{column}" = ANY(%s::text[])'
        count = len(deleted) + int(tx.run(f"DELETE {owned}", [owners]).rowcount)
        if tx.value(f"SELECT EXISTS (SELECT {owned})", [owners]):
            raise Problem(f"a trigger or a policy on {name} keeps the rows from being deleted")
        return count
    except Busy:
        raise Busy(f"another session holds a lock on {name}") from None


def _forget_messages(service: Service, keys: Sequence[str]) -> dict[str, int]:
    database, parser = service.database, service.registry.parser
    letters = dead_letters.erase(database, keys)
    if user_of(keys[0]) is None:
        return {"dead_letters": letters}
    letters += quarantine.forget_stray_conflicts(database, parser, users := set(_ids(keys)))
    inactive = set(_ids([*tombstones.inactive(database, keys)]))
    return {"dead_letters": letters, "rejected": quarantine.forget_rejected(database, parser, users, inactive)}


def _forget_the_rest(service: Service, keys: Sequence[str]) -> None:
    with service.database.transaction() as tx:
        append_lock.lock(service, tx)
        tombstones.count_erasure(tx)
        service.wake_after(tx, APPENDED)  # For live projectors.
    merges.forget_into(service.database, service.registry.parser, keys)
    with service.database.transaction() as tx:
        for extension in extensions_of(service):
            extension.on_erasure(service, tx, keys)
        dead_letters.erase(tx, keys)  # A reaction may have made one meanwhile.
        rebuild_jobs.erase(tx, keys)
        projector_state.restart_samples_at(tx, keys)
        blanking.forget(tx, keys)
        tombstones.finish(tx, keys)
