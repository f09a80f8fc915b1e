"""Appending to the journal: the one way in, for Pub/Sub, HTTP and files alike."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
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
from tasks.db.errors import Busy, Damaged, TooSlow
from tasks.db.prepared import Frequent
from tasks.ingest import duplicates, inline, marking, merges, notices, quarantine, unapplied
from tasks.journal import append_lock, corrections, damage, gaps, survey, tombstones, writing
from tasks.runtime import tracing
from tasks.runtime.counters import OTHER
from tasks.runtime.service import Service
from tasks.runtime.wakeups import APPENDED, Work, project_key, project_lane, unless_followed

# Threads queue here rather than at the append lock, where each would hold a connection that the first one needs.
_ONE_AT_A_TIME = threading.Lock()

_MOVE_TRIES = 4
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
        with tracing.spans("append", _traced(valid)):
            receipt, actions = _transact(service, batch)
    except (TooSlow, Damaged) as error:
        if isinstance(error, Damaged) and len(valid) == 1:
            damage.note(service, str(error))
            rejection = valid[0].rejected(f"it needs events that cannot be read: {error}")
            return commit(service, ParsedBatch(now, [], [*invalid, rejection], batch.dropped), on_commit)
        if len(valid) + len(invalid) <= 1:
            raise
        half, rest = len(valid) // 2, (len(invalid) + 1) // 2
        first = commit(service, ParsedBatch(now, valid[:half], invalid[:rest], batch.dropped))
        return first.then(commit(service, ParsedBatch(now, valid[half:], invalid[rest:]), on_commit))
    for action in [on_commit, *actions] if on_commit else actions:
        action()
    return receipt


def mend_merges(service: Service, keys: Collection[str]) -> None:
    """Bring these users' aliases, and the keys of their events, in line with the journal's merges."""
    for action in _transact(service, ParsedBatch(clock.now(service.database)), keys)[1]:
        action()


def _transact(
    service: Service, batch: ParsedBatch, suspects: Collection[str] = ()
) -> tuple[Receipt, list[Callable[[], object]]]:
    """Also returns what must follow the commit. That talks to other services, so it runs after the turn."""
    merging = merges.Merging(service, suspects)
    for tries_left in reversed(range(_MOVE_TRIES)):
        try:
            with (
                nullcontext() if merging.ahead else _turn(append_lock.longest_wait(service)),
                service.database.transaction(idle=inline.idle_limit(service)) as tx,
            ):
                merging.before_the_lock(tx)
                receipt = _append(service, tx, batch, merging)
                merging.before_the_commit()
                actions, tx.after_commit = tx.after_commit, []
            break
        except merges.LongMove as move:
            if len(batch.valid) > 1 or not tries_left:  # The batch is halved until the merge is alone.
                raise
            merging = merges.Merging(service, suspects, move.plan)
    return receipt, actions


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
    batch = service.registry.parser.parse_all(history.without_marks(messages), clock.now(service.database))
    history.mark(batch.valid, batch.received_at, service.settings.history_after_days)
    return batch


def _append(service: Service, tx: Transaction, batch: ParsedBatch, merging: merges.Merging) -> Receipt:
    locked = append_lock.lock(service, tx)
    valid, invalid, erased = batch.valid, batch.invalid, list[Parsed]()
    if locked.has_aliases or any(one.merged_key for one in valid):  # As by an attempt that was rolled back.
        merges.rekey(tx, valid)
    if locked.has_tombstones:
        valid, invalid, erased = tombstones.sift(tx, valid, invalid)
        merges.hide_the_erased(service, tx, valid)
    gone = len(erased) + len(batch.invalid) - len(invalid)
    accepted, repeated, conflicts, refused = _admit(service, tx, locked, merging, valid, batch.received_at)
    gaps.record(tx, accepted, erased)
    _cases.setdefault(service.database, notices.Cases()).mark(accepted, partial(survey.known_keys, tx))
    useless = unapplied.among(tx, service.registry.parser, accepted) if locked.awaits_targets else []
    notices.record(tx, noticed := notices.summed([*notices.of_events(accepted), *useless]))
    quarantine.keep_rejected(tx, invalid := invalid + refused)
    rejections = sorted(invalid + quarantine.keep_conflicts(tx, conflicts), key=attrgetter("message.line"))
    receipt = Receipt(locked.position, len(accepted), len(repeated), gone, rejections, batch.dropped, noticed)
    locked.counters += _counted(service, accepted, repeated, receipt)
    locked.save(tx)
    if accepted or merging.suspects:
        service.wake_after(tx, APPENDED)
    if conflicts:
        service.wake_after(tx, *service.registry.after_dead_letter)
    return receipt


def _admit(
    service: Service,
    tx: Transaction,
    locked: append_lock.Head,
    merging: merges.Merging,
    valid: list[Parsed],
    now: datetime,
) -> tuple[list[Parsed], list[Parsed], list[Parsed], list[Rejection]]:
    """The accepted events, duplicates, conflicts and refusals. A refused event leaves its id free for the next."""
    accepted, repeated, conflicts, refusals = list[Parsed](), list[Parsed](), list[Parsed](), list[Rejection]()
    if merging.suspects:
        _insert(service, tx, locked, merging.carry_out(tx, locked, [], now), now)
    while valid:
        found = duplicates.sort_out(tx, service.registry.parser, valid)
        refused = dict[int, str]()  # The reasons, by the `id` of the event.
        for part, segment in enumerate(merges.segments(service, tx, found.new)):
            if part:
                merges.rekey(tx, segment)
            entries = merging.carry_out(tx, locked, segment, now)
            refused |= {id(entries[at]): why for at, why in _insert(service, tx, locked, entries, now).items()}
        accepted += [one for one in found.new if id(one) not in refused] if refused else found.new
        with_firsts = [*zip(found.new, found.new, strict=True), *found.duplicates] if refused else []
        refusals += [one.rejected(refused[id(first)]) for one, first in with_firsts if id(first) in refused]
        repeated += [one for one, first in found.duplicates if id(first) not in refused]
        conflicts += [one for one, first in found.conflicts if id(first) not in refused]
        if (valid := [one for one, first in found.conflicts if id(first) in refused]) and locked.has_aliases:
            merges.rekey(tx, valid)
    return accepted, repeated, conflicts, refusals


def _insert(
    service: Service, tx: Transaction, locked: append_lock.Head, new: list[Parsed], now: datetime
) -> dict[int, str]:
    """Give the events their positions. Returns the reason for each that an inline projector refused, by its index."""
    known = tx.rows(_LANES)
    lanes = {name: (count, position) for name, count, position, _ in known}
    for position, parsed in enumerate(new, locked.position + 1):
        parsed.position = position
    marked = marking.mark(tx, locked, new)
    writing.insert(tx, new, locked.position, now)
    if marked:
        marking.record(tx, marked)
    for void in (one for one in marked.values() if one.of_a_merge and one.target_id):
        void.refolds = None  # Its events have moved, so no inline rule may refuse it. A Moved entry refolds its key.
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
