"""What a flush sends for a queued event: its current state, under the user that the queue entry names."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from models.errors import Invalid
from models.events.codec import Codec
from models.events.corrections import Correction
from models.events.documents import encoded, fields_of
from models.events.keys import digest_of, user_key, user_of
from models.events.message import Entry
from models.events.parsing import Parser
from models.events.sameness import without_duplicates
from tasks.bigquery import journal_export
from tasks.bigquery.encoding import Queued
from tasks.db.database import Database, Statements
from tasks.journal import aliases, browsing, corrections, lookup, originals
from tasks.journal.stored_text import JournalRow

_NO_ORIGIN = ""  # For a delete of one position only. NULL would match the rows of older releases.


class Claimed(NamedTuple):
    id: int
    stamp: int
    operation: str  # UPDATE or DELETE after a rewrite.
    payload: str | None  # Set only for a delete that an older release queued.
    event_id: str  # Empty once the event is erased.
    user_id: str | None
    position: int | None  # None if an older release queued it.


def read(database: Database, parser: Parser, claimed: Sequence[Claimed]) -> list[Queued]:
    """Reads as many of the claimed events as fit in one page of the journal."""
    with database.transaction(snapshot=True) as tx:
        claimed = _with_positions(tx, claimed)
        page = next(browsing.pages(tx, sorted({one.position for one in claimed if one.position})), [])
        claimed = [one for one in claimed if not page or (one.position or 0) <= page[-1].position]
        stored = {one.position: one for one in page}
        effect = corrections.of_events(tx, stored)
        same_id = _with_same_id(tx, claimed, stored, effect)
        effect |= corrections.of_events(tx, [one.position for one in same_id if one.position not in stored])
    repeats = set(_repeats(parser.codec, same_id, effect))
    journal_export.queue(database, _affected([one for one in claimed if one.operation != "INSERT"], same_id))
    return [_copy(parser, one, stored.get(one.position or 0), effect, repeats) for one in claimed]


def _with_positions(tx: Statements, claimed: Sequence[Claimed]) -> list[Claimed]:
    """Finds the positions of entries from older releases. Ids were unique then, so each is the first with its id."""
    unplaced = {one.id: one.event_id for one in claimed if not one.position and not one.payload}
    found = lookup.identities_of(tx, set(unplaced.values())) if unplaced else ()
    first = {one.event_id: one for one in sorted(found, reverse=True)}
    return [
        one._replace(position=event.position, user_id=user_of(event.ordering_key))
        if one.id in unplaced and (event := first.get(one.event_id))
        else one
        for one in claimed
    ]


def _with_same_id(
    tx: Statements, claimed: Sequence[Claimed], stored: Mapping[int, JournalRow], effect: Mapping[int, Correction]
) -> list[JournalRow]:
    """The events that share a key and an id with a claimed one and may repeat it, after a merge or an amendment."""
    merged = set(aliases.merged_into(tx, {one.ordering_key for one in stored.values()}).values())
    suspects = (one for one in stored.values() if one.ordering_key in merged or one.position in effect)
    pairs = {(one.ordering_key, one.event_id) for one in suspects}
    pairs |= {(user_key(one.user_id), one.event_id) for one in claimed if one.user_id and one.operation != "INSERT"}
    return list(lookup.under_keys(tx, pairs)) if pairs else []


def _affected(rewritten: Sequence[Claimed], same_id: Iterable[JournalRow]) -> Iterator[JournalRow]:
    """The events to send again: one that moves to or from a user can change which others with its id count."""
    ids, sent = {(one.user_id, one.event_id) for one in rewritten}, {(one.user_id, one.position) for one in rewritten}
    for one in same_id:
        if (user_id := user_of(one.ordering_key), one.event_id) in ids and (user_id, one.position) not in sent:
            yield one


def _as_corrected(event: JournalRow, effect: Mapping[int, Correction]) -> Entry | None:
    return effect[event.position].replacement if event.position in effect else event.entry


def _repeats(codec: Codec, events: Iterable[JournalRow], effect: Mapping[int, Correction]) -> Iterator[int]:
    """The positions of events that differ from an earlier one only in `user_id`, and so do not count."""
    groups = defaultdict(list)
    for event in sorted(events):
        if entry := _as_corrected(event, effect):
            groups[event.ordering_key, event.event_id].append(entry)
    for (key, _), group in (item for item in groups.items() if len(item[1]) > 1):
        declared = [one for one in group if one.event_type in codec.classes]
        yield from {one.position for one in declared} - {
            one.position for one in without_duplicates(codec, declared, [key])
        }
        seen = set[bytes]()
        for entry in (one for one in group if one.event_type not in codec.classes):
            with suppress(Invalid):
                fields = fields_of(entry.text) | {"user_id": None, "event_type": entry.event_type}
                if (content := encoded(sorted(fields.items()))) in seen:
                    yield entry.position
                seen.add(content)


def _copy(
    parser: Parser,
    claimed: Claimed,
    event: JournalRow | None,
    effect: Mapping[int, Correction],
    repeats: Collection[int],
) -> Queued:
    """The row to send for a claimed event. It has no payload if the event was erased."""
    if not (claimed.position and claimed.event_id) or (event is None and claimed.operation != "DELETE"):
        return Queued(*claimed[:4])
    row = {"user_id": claimed.user_id, "event_id": claimed.event_id, "position": claimed.position, "origin": _NO_ORIGIN}
    sent = None
    if event and event.position not in repeats:
        key = parser.named_key(event.event_type, event.text) or event.ordering_key
        # A device's event can have the key, id and source of another. See `models.events.devices.can_repeat`.
        origin = [key, originals.source(event), event.event_type, event.sent_as.is_device_correction]
        row["origin"] = digest_of(json.dumps(origin)).hex()
        if user_of(event.ordering_key) == claimed.user_id and (sent := _as_corrected(event, effect)):
            row |= {"event_type": sent.event_type, "data": sent.text, "received_at": event.received_at.isoformat()}
            row["envelope"] = parser.codec.renamed_envelope(sent.event_type, sent.text)
    return Queued(claimed.id, claimed.stamp, "INSERT" if sent else "DELETE", msgspec.json.encode(row).decode())
