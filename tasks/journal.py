"""Appending to the journal: the one way in, for Pub/Sub, HTTP and files alike."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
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


def append(service: Service, messages: Iterable[Message], on_commit: Callable[[], object] | None = None) -> Receipt:
    """Once this has called `on_commit`, each message is in the journal, is a duplicate, or is kept with a reason."""
    now = datetime.now(UTC)
    valid, invalid = _parse(service, messages, now)
    idle = max((idle_limit(one) for one in service.registry.projectors.values() if one.inline), default=0)
    with _ONE_AT_A_TIME, service.database.transaction(idle=idle) as tx:
        tx.after_commit += [on_commit] if on_commit else []
        return append_in(service, tx, valid, invalid, now)


def _parse(service: Service, messages: Iterable[Message], now: datetime) -> tuple[list[Parsed], list[Rejection]]:
    parse, valid, invalid = service.registry.parser.parse, [], []
    for message in messages:
        try:
            valid.append(parse(message, now))
        except Invalid as reason:
            invalid.append(Rejection(message, str(reason)))
    return valid, invalid


def append_in(
    service: Service, tx: Transaction, valid: list[Parsed], invalid: list[Rejection], now: datetime
) -> Receipt:
    locked = head.lock(service, tx)
    sent, erased = len(valid) + len(invalid), list[Parsed]()
    if locked.has_tombstones:
        valid, invalid, erased = tombstones.sift(tx, valid, invalid)
    dropped = sent - len(valid) - len(invalid)
    new, repeated, conflicts = duplicates.sort_out(tx, valid)
    lanes = {name: (count, position) for name, count, position in tx.rows(_LANES)}
    journal_rows.insert(tx, new, locked.position, now)
    applied, refused = inline.apply(service, tx, new, locked.position, lanes)
    accepted = [parsed for number, parsed in enumerate(new) if number not in refused] if refused else new
    invalid = invalid + [Rejection(new[number].message, reason) for number, reason in refused.items()]
    gaps.record(tx, accepted, erased)
    turned_away.keep_rejected(tx, invalid)
    rejections = sorted(invalid + turned_away.keep_conflicts(tx, conflicts), key=attrgetter("message.line"))
    locked.position += len(new)
    locked.tallies += _tallies(service, accepted, repeated, len(rejections), dropped)
    locked.save(tx)
    behind = service.registry.projectors.keys() & lanes.keys() - applied
    waiting = {name: lanes[name][0] for name in behind}
    service.wake_after(tx, *_wake_ups(service, accepted, waiting), *[PUBLISH_DEAD_LETTERS][: len(conflicts)])
    if locked.position % _ROLL_CALL < len(new):
        service.wake_after(tx, *(project_lane(name, lane) for name in waiting for lane in range(waiting[name])))
    return Receipt(locked.position, len(accepted), len(repeated), dropped, rejections)


def _tallies(
    service: Service, accepted: list[Parsed], repeated: list[Parsed], rejected: int, erased: int
) -> Counter[str]:
    counts = Counter({f"journal|{OTHER}|rejected": rejected, f"journal|{OTHER}|erased": erased})
    for group, known, unknown in ((accepted, "accepted", "skipped"), (repeated, "duplicate", "duplicate")):
        for event_type, count in Counter(map(attrgetter("event_type"), group)).items():
            declared = event_type in service.registry.event_types
            counts[f"journal|{event_type}|{known}" if declared else f"journal|{OTHER}|{unknown}"] += count
    return counts


def _wake_ups(service: Service, accepted: Sequence[Parsed], lanes: dict[str, int]) -> list[Work]:
    """A task per event and interested projector, merged into one for each lane."""
    work = [APPENDED] if accepted else []
    for name, projector in service.registry.projectors.items():
        if name in lanes:
            types, woken = projector.event_types, dict[int, str]()
            for parsed in accepted:
                if types is None or parsed.event_type in types:
                    woken.setdefault(lane_of(parsed.ordering_key, lanes[name]), parsed.ordering_key)
                    if len(woken) == lanes[name]:
                        break
            work += [project_key(name, key, lane) for lane, key in woken.items()]
    return work
