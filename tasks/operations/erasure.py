"""Erasing a user, or any other key. The tombstone is committed first, so that beat can finish after a crash."""

import json
import logging
import random
import re
from contextlib import suppress
from time import monotonic
from typing import Any, NotRequired, cast

from typing_extensions import TypedDict

from models.errors import Invalid
from models.events.envelope import RESERVED
from models.events.keys import user_of
from models.plurals import counted
from models.projection.changes import differences
from tasks.audit import actions
from tasks.db import rows
from tasks.db.arguments import checked_id
from tasks.db.database import Transaction
from tasks.db.errors import Busy, Problem, Unwritable
from tasks.derived import failed, owed
from tasks.derived import records as derived
from tasks.inbox import of_a_key as inbox
from tasks.ingest import quarantine
from tasks.journal import aliases, append_lock, browsing, entries, gaps, merges, strays, survey, tombstones, writing
from tasks.journal.segments import DAMAGED
from tasks.operations import pending_erasures
from tasks.projection import checkpoints, dead_letters, outbox, parked_keys, projector_state
from tasks.refold import rebuild_jobs, whole_records
from tasks.runtime.extension import extensions_of
from tasks.runtime.service import Service
from tasks.runtime.wakeups import APPENDED, rows_changed

log = logging.getLogger(__name__)

WORKERS_LOCK = "finish erasures"
_BEGUN = "the erasure has begun, and the workers will finish it once this is put right"
_AGGREGATE_ID = re.compile(r'"aggregate_id"\s*:\s*("(?:[^"\\]|\\.)*+"|-?[0-9]+)')
_AGGREGATE_VERSION = re.compile(r'"aggregate_version"\s*:\s*"?([1-9][0-9]{0,8})\b')


class Erasure(TypedDict):
    events: int
    rows: int
    dead_letters: int
    rejected: int
    warnings: NotRequired[list[str]]
    pending: NotRequired[list[str]]


def erase(service: Service, key: str) -> Erasure:
    """The counts of what was removed, and any `warnings`. Until the person is gone, `pending` says what holds them.

    Nothing in the result names them, because Celery keeps it.
    """
    with actions.recording(service, "erase", key=key) as entry:
        unknown = why_unknown(service, key)
        # A tombstone that came with an export may be of someone who has merges here.
        if not tombstones.is_finished(service.database, key) or aliases.of_person(service.database, key) != [key]:
            leave_tombstone(service, key)
        result = _finish_now(service, keys := tombstones.of_person(service.database, key))
        if unknown and not any(result.values()):
            result["warnings"] = [f"{unknown}; later events with it are dropped"]
        if pending := pending_erasures.wait_for(service, keys):
            result["pending"], entry["pending"] = pending, True
    return cast(Erasure, result)


def _finish_now(service: Service, keys: list[str]) -> dict[str, Any]:
    removed = dict[str, Any]()
    for key in keys:
        try:
            of_one = finish(service, key)
        except (Problem, Unwritable) as error:
            kind = type(error) if isinstance(error, Problem) else Problem
            raise kind(f"{_BEGUN}: {_without_the_user(key, error)}") from None
        removed |= {what: removed[what] + found if what in removed else found for what, found in of_one.items()}
    return removed


def why_unknown(service: Service, key: str) -> str | None:
    """None if the service holds a message of the key's. A mistyped id would be banned, so callers ask."""
    own = aliases.resolved(tx := service.database, key)
    if survey.has_events(tx, None, own, 0, entries.head(tx)) or quarantine.holds(tx, key):
        return None
    if any(inbox.held_on(tx, service.registry.parser, [key])):
        return None
    return "this id was erased before" if tombstones.erased(tx, [key]) else "the service has never seen this id"


def leave_tombstone(service: Service, key: str) -> list[str]:
    """Under the append lock, so that every message of the key is either stored before it or dropped.

    Returns all the keys of the person, each of which gets one.
    """
    with service.database.transaction() as tx:
        locked = append_lock.lock(service, tx)
        keys = tombstones.add(tx, locked, key)
        locked.save(tx)
    return keys


def finish_all(service: Service) -> None:
    """In one process at a time, so that erasures that hang cannot take every worker."""
    if tombstones.unfinished(service.database) or tombstones.pending(service.database):
        with service.exclusively(WORKERS_LOCK) as alone:
            if alone:
                causes = _finish_each(alone)
                pending_erasures.release(alone, tombstones.pending(alone.database))
                if causes:
                    raise Problem(f"{counted(len(causes), 'erasure')} could not be finished: {causes[-1]}")


def _finish_each(service: Service) -> list[str]:
    """The causes of the failures. Those get one slice of time, so the order is random to give every erasure a turn."""
    keys, causes, slice_ends = tombstones.unfinished(service.database), [], monotonic() + service.timing.task_slice
    for key in random.sample(keys, len(keys)):
        try:
            finish(service, key)
        except Exception as error:
            causes.append(_without_the_user(key, error))
            if monotonic() > slice_ends:
                break
    return causes


def finish(service: Service, key: str) -> dict[str, Any]:
    """The events go before the rows: a lane that has read some still holds its lock, and later ones find none."""
    recorded = inbox.erase(service, key)
    unsearched = _claim_strays(service, key)
    _note_former_keys(service, key)
    for extension in extensions_of(service):
        extension.before_erasure(service, key)
    unreadable = _forget_gaps(service, key)
    if positions := browsing.positions_of(service.database, [key], 0, entries.head(service.database)):
        actions.forget_events(service.database, key)
        dead_letters.erase_elsewhere(service.database, key, positions)
    events = recorded + writing.delete_key(service.database, key)
    deleted = sum(_forget_rows(service, key, one) for one in projector_state.of_all(service.database).values())
    deleted += _forget_derived_rows(service, key)
    removed: dict[str, Any] = {"events": events, "rows": deleted, **_forget_messages(service, key)}
    # A repeat that finds nothing must not start the copies' waits again, or it could never report success.
    if any(removed.values()) or not tombstones.is_finished(service.database, key):
        _forget_the_rest(service, key)
    warnings = [_warning(unreadable)] if unreadable else []
    warnings += [f"another key's events could not be searched; erase again when they can: {one}" for one in unsearched]
    return removed | {"warnings": warnings} if warnings else removed


def _claim_strays(service: Service, key: str) -> list[str]:
    """Move the user's events that are under other keys to theirs. Returns why any could not be searched."""
    user_id, owners, damaged = user_of(key), service.registry.parser.owners, dict[int, str]()
    if user_id is not None and (found := strays.of_user(service.database, owners, user_id, damaged.__setitem__)):
        with service.database.transaction() as tx:
            append_lock.lock(service, tx)
            tombstones.reopen(tx, key)
            strays.move(tx, found, key)
    return sorted(set(damaged.values()))


def _note_former_keys(service: Service, key: str) -> None:
    """After an unmerge, the other user's rows reflect this one's events until each projector has refolded them."""
    if others := merges.plan(service.database, service.registry.parser, [key]).before.keys() - {key}:
        tombstones.add_former_keys(service.database, key, others - tombstones.erased(service.database, others))


def _without_the_user(key: str, error: Exception) -> str:
    """For logs and Celery's results, which outlast the erasure. PostgreSQL and triggers may quote the id."""
    text = str(error).partition(". ")[0] if isinstance(error, Unwritable) else str(error)
    return re.sub(rf"(?<!\w){re.escape(key.partition(':')[2])}(?!\w)", "(the user)", text)


def _forget_gaps(service: Service, key: str) -> list[int]:
    """An aggregate's id can name its user, and only the events tell which aggregates are the user's.

    Returns the positions of the events that cannot be decoded.
    """
    unreadable = []
    for page in entries.of_keys(service.database, None, {key: (0, entries.head(service.database))}, placeholders=True):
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
        _erase_versions(service, whole_records.unreadable_versions(service, len(unreadable)))
        log.warning("erasing a user: %s", _warning(unreadable))
    return unreadable


def _erase_versions(service: Service, versions: list[gaps.Version]) -> None:
    with service.database.transaction() as tx:
        append_lock.lock(service, tx)
        gaps.erase(tx, versions)


def _salvaged_version(text: str) -> list[gaps.Version]:
    with suppress(ValueError, Problem):
        if (aggregate := _AGGREGATE_ID.search(text)) and (version := _AGGREGATE_VERSION.search(text)):
            return [(checked_id("it", json.loads(aggregate[1])), int(version[1]))]
    return []


def _warning(unreadable: list[int]) -> str:
    events = counted(len(unreadable), "event")
    return f"{events} could not be read before being erased, the first at position {unreadable[0]}"


def _forget_rows(service: Service, key: str, projector: projector_state.State) -> int:
    with service.database.transaction() as tx:
        checkpoints.lock_all(service, tx, projector.name)
        tx.limit_lock_waits(service.timing.erasure_lock_wait)
        parked_keys.erase(tx, projector.name, key)
        return sum(_delete_rows(service, tx, key, table, column) for table, column in projector.tables_of(key).items())


def _forget_derived_rows(service: Service, key: str) -> int:
    """After their sources, and without the sinks, which may be paused or no longer declared."""
    with service.database.transaction() as tx:
        for name in derived.of_all(tx):
            derived.interrupt(tx, name)
        tx.limit_lock_waits(service.timing.erasure_lock_wait)
        owners = derived.owners_of(tx, key)
        count = sum(_delete_rows(service, tx, key, table, column) for table, column in owners.items())
        owed.erase(tx, key, owners)
        failed.erase(tx, key)
        return count


def _forget_messages(service: Service, key: str) -> dict[str, int]:
    database, parser, user_id = service.database, service.registry.parser, user_of(key)
    letters = dead_letters.erase(database, key)
    if user_id is None:
        return {"dead_letters": letters, "rejected": 0}
    letters += quarantine.forget_stray_conflicts(database, parser, user_id)
    return {"dead_letters": letters, "rejected": quarantine.forget_rejected(database, parser, user_id)}


def _forget_the_rest(service: Service, key: str) -> None:
    with service.database.transaction() as tx:
        append_lock.lock(service, tx)
        tombstones.count_erasure(tx)
        service.wake_after(tx, APPENDED)  # For live projectors.
    with service.database.transaction() as tx:
        for extension in extensions_of(service):
            extension.on_erasure(service, tx, key)
        dead_letters.erase(tx, key)  # A reaction may have made one meanwhile.
        rebuild_jobs.erase(tx, key)
        projector_state.restart_samples_at(tx, key)
        actions.forget(tx, key)
        merges.forget_into(tx, service.registry.parser, key)
        tombstones.finish(tx, key)


def _delete_rows(service: Service, tx: Transaction, key: str, name: str, column: str) -> int:
    """Extensions erase a user by id. Of any other key they are told only which rows were deleted."""
    known = [table for table in service.registry.tables if table.name == name]
    try:
        stored = rows.load_owned(tx, known if user_of(key) is None else (), [key])
        outbox.store(service, tx, deleted := list(differences(stored, {})))
        service.wake_after(tx, rows_changed(json.dumps({name: [[key.partition(":")[2]]]})))
        for extension in extensions_of(service):
            extension.before_rows_erased(service, tx, name, column, key.partition(":")[2])
        owned, owner = f'FROM "{name}" WHERE "{column}" = %s', [key.partition(":")[2]]
        count = len(deleted) + int(tx.run(f"DELETE {owned}", owner).rowcount)
        if tx.value(f"SELECT EXISTS (SELECT {owned})", owner):
            raise Problem(f"a trigger or a policy on {name} keeps the rows from being deleted")
        return count
    except Busy:
        raise Busy(f"another session holds a lock on {name}") from None
