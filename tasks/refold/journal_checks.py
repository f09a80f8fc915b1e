"""Checking the engine's records that belong to no one key: the gaps, the archive's index of ids, and the head."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice

from models.errors import Invalid
from models.events.envelope import RESERVED, Event
from models.events.gaps import senders_of
from models.events.keys import ordering_key_of
from tasks.db.database import Statements
from tasks.journal import append_lock, audit, entries, gap_audit, gaps, segments
from tasks.journal.gap_audit import Received
from tasks.journal.stored_text import device_mark
from tasks.runtime.service import Service

_IDS_AT_ONCE = 10_000
_MENDED_AT_ONCE = 200  # Aggregates, under the append lock.


@dataclass
class Fault:
    key: str | None
    text: str
    mended: bool = False


def check(service: Service, *, repair: bool) -> Iterator[Fault]:
    """Yield each fault, and mend it if `repair` is set. This reads the whole journal in one snapshot."""
    with closing(Received()) as received, closing(Received()) as wrong:
        with service.database.transaction(snapshot=True, by_key=False) as tx:
            surplus, too_low = audit.with_surplus_ids(tx), audit.too_low_in_head(tx)
        with service.database.transaction(snapshot=True) as tx:
            head, (lacking, damaged) = entries.head(tx), _read(service, tx, 0, received)
            received.add_those_with_gaps(tx)
            for group in received.groups():
                for aggregate, text in gap_audit.faults(tx, group, received):
                    wrong.add([(aggregate.id, 0)])
                    yield Fault(None, text, repair)
        unindexed = sorted({*surplus, *lacking} - {*damaged})
        if repair and (unindexed or too_low):
            with service.database.transaction() as tx:
                append_lock.lock(service, tx)
                audit.raise_in_head(tx, too_low)
                audit.index_again(tx, unindexed)
        if repair:
            _mend_gaps(service, (name for group in wrong.groups() for name in group), received, head)
    yield from (Fault(None, f"{name} in the journal's head is too low", repair) for name in too_low)
    yield from (Fault(None, f"the archived ids differ from the events of segment {one}", repair) for one in unindexed)
    yield from (Fault(None, segments.why_damaged(one)) for one in damaged)


def unreadable_versions(service: Service, events: int) -> list[gaps.Version]:
    """The aggregate versions that this many unreadable events could have. This reads the whole journal."""
    with closing(Received()) as received, service.database.transaction(snapshot=True) as tx:
        _read(service, tx, 0, received)
        received.add_those_with_gaps(tx)
        runs = [found for group in received.groups() for found in gap_audit.unaccounted(tx, group)]
    return [(name, at) for name, (first, last) in runs if last - first < events for at in range(first, last + 1)]


def _read(service: Service, tx: Statements, after: int, received: Received) -> tuple[list[int], list[int]]:
    """Add the versions of the events after a position to `received`.

    Returns the segments whose ids are not indexed, and the damaged segments.
    """
    for page in audit.recent_after(tx, after):
        _note(service, page, received)
    lacking, damaged, ids = list[int](), list[int](), list[tuple[int, str]]()
    for number, events in audit.archived_after(tx, after):
        if events is None:
            damaged.append(number)
            received.is_whole = False
        _note(service, events or (), received)
        ids += [(number, one.event_id) for one in events or ()]
        if len(ids) >= _IDS_AT_ONCE:
            lacking, ids = lacking + audit.lacking_ids(tx, ids), []
    return lacking + audit.lacking_ids(tx, ids), damaged


def _note(service: Service, events: Iterable[audit.Stored], received: Received) -> None:
    parser, sent = service.registry.parser, list[tuple[str, str, int, bool]]()
    for one in (one for one in events if not one.event_type.startswith(RESERVED)):
        if (event := _envelope(service, one)) is None:
            received.is_whole = False
        elif version := gaps.version_of(event):
            key = parser.named_key(one.event_type, one.text) if type(event) is Event else ordering_key_of(event)
            sent.append((version[0], key or one.ordering_key, version[1], device_mark(one.attributes) is not None))
    received.add((aggregate_id, version) for aggregate_id, _, version, _ in sent)
    received.add_senders(senders_of(sent))


def _envelope(service: Service, event: audit.Stored) -> Event | None:
    codec = service.registry.parser.codec
    for read in (codec.decode, codec.envelope):  # `decode` is faster, but `envelope` accepts more.
        with suppress(Invalid):
            return read(event.event_type, event.text)
    return None


def _mend_gaps(service: Service, aggregate_ids: Iterator[str], received: Received, head: int) -> None:
    """Mend these aggregates' gaps. `received` is complete up to `head`, and is brought up to date for each group."""
    while some := list(islice(aggregate_ids, _MENDED_AT_ONCE)):
        with service.database.transaction(snapshot=True) as tx:
            _read(service, tx, head, received)
            head = entries.head(tx)
        with service.database.transaction() as tx:
            append_lock.lock(service, tx)
            _read(service, tx, head, received)
            for aggregate, _ in gap_audit.faults(tx, received.of(some), received):
                aggregate.mend(tx)
