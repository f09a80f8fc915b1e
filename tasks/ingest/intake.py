"""Appending to the journal: the one way in, for Pub/Sub, HTTP and files alike."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from multiprocessing.pool import ThreadPool
from operator import attrgetter

from models.errors import Invalid
from models.keys import lane_of
from models.message import Message, Receipt, Rejection
from models.parsing import Parsed
from tasks import duplicates, gaps, head, inline, journal_rows, tombstones, turned_away
from tasks.database import Transaction
from tasks.service import Service
from tasks.tallies import OTHER
from tasks.watch import idle_limit
from tasks.work import APPENDED, PUBLISH_DEAD_LETTERS, Work, project_key, project_lane

# Threads queue here rather than at the append lock, where each would hold a connection that the first one needs.
_ONE_AT_A_TIME = threading.Lock()

_ROLL_CALL = 10_000  # At every so many positions all lanes are woken, so that one with no events keeps up as well.

_LANES = "SELECT projector, lanes, position FROM projection_engine.checkpoints WHERE lane = 0"

_Checked = tuple[list[Parsed], list[Rejection], datetime]  # The valid, the invalid, and when they were received.


def append(service: Service, messages: Iterable[Message], on_commit: Callable[[], object] | None = None) -> Receipt:
    """Once this has called `on_commit`, each message is in the journal, is a duplicate, or is kept with a reason."""
    return _commit(service, _parse(service, messages), on_commit)


def append_each(service: Service, batches: Iterable[Iterable[Message]]) -> Iterator[Receipt]:
    """Append batch after batch, reading and parsing the next while the database takes the last."""
    parsed = (_parse(service, batch) for batch in batches)
    with ThreadPool(1) as pool:  # Unlike an executor, it does not wait at its end for a pipe that is silent.
        ahead = pool.apply_async(next, (parsed, None))
        while current := ahead.get():
            ahead = pool.apply_async(next, (parsed, None))
            yield _commit(service, current)


def _commit(service: Service, checked: _Checked, on_commit: Callable[[], object] | None = None) -> Receipt:
    idle = max((idle_limit(one) for one in service.registry.projectors.values() if one.inline), default=0)
    with _ONE_AT_A_TIME, service.database.transaction(idle=idle) as tx:
        tx.after_commit += [on_commit] if on_commit else []
        return _append(service, tx, *checked)


def _parse(service: Service, messages: Iterable[Message]) -> _Checked:
    now = datetime.now(UTC)
    parse, valid, invalid = service.registry.parser.parse, [], []
    for message in messages:
        try:
            valid.append(parse(message, now))
        except Invalid as reason:
            invalid.append(Rejection(message, str(reason)))
    return valid, invalid, now


def _append(service: Service, tx: Transaction, valid: list[Parsed], invalid: list[Rejection], now: datetime) -> Receipt:
    locked = head.lock(service, tx)
    sent, erased = len(valid) + len(invalid), list[Parsed]()
    if locked.has_tombstones:
        valid, invalid, erased = tombstones.sift(tx, valid, invalid)
    dropped = sent - len(valid) - len(invalid)
    accepted, repeated, conflicts, refused = _admit(service, tx, locked, valid, now)
    gaps.record(tx, accepted, erased)
    turned_away.keep_rejected(tx, invalid := invalid + refused)
    rejections = sorted(invalid + turned_away.keep_conflicts(tx, conflicts), key=attrgetter("message.line"))
    locked.tallies += _tallies(service, accepted, repeated, len(rejections), dropped)
    locked.save(tx)
    if accepted:
        service.wake_after(tx, APPENDED)
    if conflicts:
        service.wake_after(tx, PUBLISH_DEAD_LETTERS)
    return Receipt(locked.position, len(accepted), len(repeated), dropped, rejections)


def _admit(
    service: Service, tx: Transaction, locked: head.Head, valid: list[Parsed], now: datetime
) -> tuple[list[Parsed], list[Parsed], list[Parsed], list[Rejection]]:
    """The accepted events, duplicates, conflicts and refusals. A refused event leaves its id free for the next."""
    accepted, repeated, conflicts, refusals = list[Parsed](), list[Parsed](), list[Parsed](), list[Rejection]()
    while valid:
        new, same, other = duplicates.sort_out(tx, valid)
        refused = _insert(service, tx, locked, new, now)
        accepted += [parsed for number, parsed in enumerate(new) if number not in refused] if refused else new
        refusals += [Rejection(new[number].message, reason) for number, reason in refused.items()]
        freed = {new[number].event.event_id: reason for number, reason in refused.items()}
        refusals += [Rejection(one.message, freed[one.event.event_id]) for one in same if one.event.event_id in freed]
        repeated += [parsed for parsed in same if parsed.event.event_id not in freed]
        conflicts += [parsed for parsed in other if parsed.event.event_id not in freed]
        valid = [parsed for parsed in other if parsed.event.event_id in freed]
    return accepted, repeated, conflicts, refusals


def _insert(service: Service, tx: Transaction, locked: head.Head, new: list[Parsed], now: datetime) -> dict[int, str]:
    """Give the events their positions. Returns the reason for each that an inline projector refused, by its index."""
    lanes = {name: (count, position) for name, count, position in tx.rows(_LANES)}
    journal_rows.insert(tx, new, locked.position, now)
    applied, refused = inline.apply(service, tx, new, locked.position, lanes)
    locked.position += len(new)
    behind = {name: lanes[name][0] for name in service.registry.projectors if name in lanes and name not in applied}
    if locked.position % _ROLL_CALL < len(new):
        service.wake_after(tx, *(project_lane(name, lane) for name in behind for lane in range(behind[name])))
    else:
        service.wake_after(tx, *_wake_ups(service, new, behind))
    return refused


def _tallies(
    service: Service, accepted: list[Parsed], repeated: list[Parsed], rejected: int, erased: int
) -> Counter[str]:
    counts = Counter({f"journal|{OTHER}|rejected": rejected, f"journal|{OTHER}|erased": erased})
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
            if types is None or parsed.event_type in types:
                woken.setdefault(lane_of(parsed.ordering_key, count), parsed.ordering_key)
                if len(woken) == count:
                    break
        yield from (project_key(name, key, lane) for lane, key in woken.items())
