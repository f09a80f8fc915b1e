"""Appending to the journal: the one way in, for Pub/Sub, HTTP and files alike."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from multiprocessing.pool import ThreadPool
from operator import attrgetter
from weakref import WeakKeyDictionary

from models.events import history
from models.events.keys import lane_of
from models.events.message import Message, Receipt, Rejection
from models.events.parsed import Parsed, ParsedBatch
from tasks.db import clock
from tasks.db.database import Database, Transaction
from tasks.db.errors import Busy, TooSlow
from tasks.db.prepared import Frequent
from tasks.ingest import duplicates, inline, marking, merges, notices, quarantine
from tasks.journal import append_lock, corrections, gaps, survey, tombstones, writing
from tasks.runtime import tracing
from tasks.runtime.counters import OTHER
from tasks.runtime.service import Service
from tasks.runtime.wakeups import APPENDED, Work, project_key, project_lane, unless_followed

# Threads queue here rather than at the append lock, where each would hold a connection that the first one needs.
_ONE_AT_A_TIME = threading.Lock()

_WAKE_ALL_EVERY = 10_000  # Positions. A lane with no events of its own must also move its checkpoint now and then.

_LANES = Frequent("""
    SELECT projector, lanes, position, paused = 'operator'
    FROM projection_engine.checkpoints JOIN projection_engine.projectors ON name = projector WHERE lane = 0
""")

_cases = WeakKeyDictionary[Database, notices.Cases]()


def append(service: Service, messages: Iterable[Message], on_commit: Callable[[], object] | None = None) -> Receipt:
    """Once this has called `on_commit`, each message is in the journal, is a duplicate, or is kept with a reason."""
    return commit(service, parse(service, messages), on_commit)


def append_each(service: Service, batches: Iterable[Iterable[Message]]) -> Iterator[Receipt]:
    """Append batch after batch, reading and parsing the next while the database takes the last."""
    parsed = (parse(service, batch) for batch in batches)
    with ThreadPool(1) as pool:  # Unlike an executor, it does not wait at its end for a pipe that is silent.
        ahead = pool.apply_async(next, (parsed, None))
        while (current := ahead.get()) is not None:
            ahead = pool.apply_async(next, (parsed, None))
            yield commit(service, current)


def commit(service: Service, batch: ParsedBatch, on_commit: Callable[[], object] | None = None) -> Receipt:
    valid, invalid, now = batch.valid, batch.invalid, batch.received_at
    try:
        with (
            tracing.spans("append", _traced(valid)),
            _turn(append_lock.longest_wait(service)),
            service.database.transaction(idle=inline.idle_limit(service)) as tx,
        ):
            receipt = _append(service, tx, batch)
            actions, tx.after_commit = tx.after_commit, []  # They talk to other services, so they run after the turn.
    except TooSlow:
        if len(valid) + len(invalid) <= 1:
            raise
        half, rest = len(valid) // 2, (len(invalid) + 1) // 2
        first = commit(service, ParsedBatch(now, valid[:half], invalid[:rest], batch.dropped))
        return first.then(commit(service, ParsedBatch(now, valid[half:], invalid[rest:]), on_commit))
    for action in [on_commit, *actions] if on_commit else actions:
        action()
    return receipt


def _traced(events: list[Parsed]) -> list[tracing.Parent]:
    texts = ((writing.attributes_text(one.message.attributes), one.text, one.event_type) for one in events)
    found = ((tracing.parent_in(*own), event_type) for *own, event_type in (texts if tracing.tracer() else ()))
    return [(parent, {"event_type": str(event_type)}) for parent, event_type in found if parent]


@contextmanager
def _turn(seconds: float) -> Iterator[None]:
    if not _ONE_AT_A_TIME.acquire(timeout=seconds):
        raise Busy(f"this process's earlier appends have not ended within {seconds:g} s")
    try:
        yield
    finally:
        _ONE_AT_A_TIME.release()


def parse(service: Service, messages: Iterable[Message]) -> ParsedBatch:
    return service.registry.parser.parse_all(history.without_marks(messages), clock.now(service.database))


def _append(service: Service, tx: Transaction, batch: ParsedBatch) -> Receipt:
    locked = append_lock.lock(service, tx)
    valid, invalid, erased = batch.valid, batch.invalid, list[Parsed]()
    if locked.has_aliases:
        merges.rekey(tx, valid)
    if locked.has_tombstones:
        valid, invalid, erased = tombstones.sift(tx, valid, invalid)
    gone = len(erased) + len(batch.invalid) - len(invalid)
    accepted, repeated, conflicts, refused = _admit(service, tx, locked, valid, batch.received_at)
    gaps.record(tx, accepted, erased)
    _cases.setdefault(service.database, notices.Cases()).mark(accepted, partial(survey.known_keys, tx))
    notices.record(tx, noticed := notices.of_events(accepted))
    quarantine.keep_rejected(tx, invalid := invalid + refused)
    rejections = sorted(invalid + quarantine.keep_conflicts(tx, conflicts), key=attrgetter("message.line"))
    receipt = Receipt(locked.position, len(accepted), len(repeated), gone, rejections, batch.dropped, noticed)
    locked.counters += _counted(service, accepted, repeated, receipt)
    locked.save(tx)
    if accepted:
        service.wake_after(tx, APPENDED)
    if conflicts:
        service.wake_after(tx, *service.registry.after_dead_letter)
    return receipt


def _admit(
    service: Service, tx: Transaction, locked: append_lock.Head, valid: list[Parsed], now: datetime
) -> tuple[list[Parsed], list[Parsed], list[Parsed], list[Rejection]]:
    """The accepted events, duplicates, conflicts and refusals. A refused event leaves its id free for the next."""
    accepted, repeated, conflicts, refusals = list[Parsed](), list[Parsed](), list[Parsed](), list[Rejection]()
    while valid:
        new, same, other = duplicates.sort_out(tx, service.registry.parser, valid)
        refused = dict[str, Rejection]()
        for part, segment in enumerate(merges.segments(service, new)):
            if part:
                merges.rekey(tx, segment)
            entries, unmerged = merges.carry_out(service, tx, locked, segment)
            refused |= unmerged
            for number, reason in _insert(service, tx, locked, entries, now).items():
                refused[entries[number].event.event_id] = entries[number].rejected(reason)
        accepted += [parsed for parsed in new if parsed.event.event_id not in refused] if refused else new
        refusals += refused.values()
        freed = {event_id: rejection.reason for event_id, rejection in refused.items()}
        refusals += [one.rejected(freed[one.event.event_id]) for one in same if one.event.event_id in freed]
        repeated += [parsed for parsed in same if parsed.event.event_id not in freed]
        conflicts += [parsed for parsed in other if parsed.event.event_id not in freed]
        if (valid := [parsed for parsed in other if parsed.event.event_id in freed]) and locked.has_aliases:
            merges.rekey(tx, valid)
    return accepted, repeated, conflicts, refusals


def _insert(
    service: Service, tx: Transaction, locked: append_lock.Head, new: list[Parsed], now: datetime
) -> dict[int, str]:
    """Give the events their positions. Returns the reason for each that an inline projector refused, by its index."""
    known = tx.rows(_LANES)
    lanes = {name: (count, position) for name, count, position, _ in known}
    marked = marking.mark(tx, locked, new)
    history.mark(new, now, service.settings.history_after_days)
    writing.insert(tx, new, locked.position, now)
    if marked:
        marking.record(tx, marked)
    applied, refused = inline.apply(service, tx, new, locked.position, lanes)
    if marked:
        locked.awaits_targets = corrections.any_waiting(tx)
    locked.position += len(new)
    to_wake = service.registry.projectors.keys() - applied
    behind = {name: count for name, count, _, paused in known if name in to_wake and not paused}
    if locked.position % _WAKE_ALL_EVERY < len(new):
        service.wake_after(tx, *(project_lane(name, lane) for name in behind for lane in range(behind[name])))
    else:
        service.wake_after(tx, *map(unless_followed, _wake_ups(service, new, behind)))
    return refused


def _counted(service: Service, accepted: list[Parsed], repeated: list[Parsed], receipt: Receipt) -> Counter[str]:
    unread = {"rejected": len(receipt.rejections), "erased": receipt.erased, "dropped": receipt.dropped}
    counts = Counter({f"journal|{OTHER}|{outcome}": count for outcome, count in unread.items()})
    for group, known, unknown in ((accepted, "accepted", "skipped"), (repeated, "duplicate", "duplicate")):
        for event_type, count in Counter(map(attrgetter("event_type"), group)).items():
            declared = event_type in service.registry.event_types
            counts[f"journal|{event_type}|{known}" if declared else f"journal|{OTHER}|{unknown}"] += count
    return counts


def _wake_ups(service: Service, events: Sequence[Parsed], lanes: dict[str, int]) -> Iterator[Work]:
    """A task per event and interested projector, merged into one for each lane."""
    for name, count in lanes.items():
        types, woken = service.registry.projectors[name].event_types, dict[int, str]()
        for parsed in events:
            if types is None or parsed.event_type in types or parsed.refolds:
                woken.setdefault(lane_of(parsed.ordering_key, count), parsed.ordering_key)
                if len(woken) == count:
                    break
        yield from (project_key(name, key, lane) for lane, key in woken.items())
