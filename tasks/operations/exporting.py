"""Exporting the journal as JSON Lines that `ingest` takes, and reading such an export back."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec

from models.errors import Invalid
from models.events.anonymous import Anonymiser
from models.events.calendar import Calendar
from models.events.corrections import ERASED, MERGED, MOVED, VOIDED
from models.events.devices import FROM_DEVICE
from models.events.documents import as_object, encoded, exact_value_of
from models.events.history import as_exported
from models.events.message import Message
from models.events.parsed import ALREADY_READ, DISCARDED_BY, VERBATIM
from models.events.parsing import Parser
from models.events.sources import SOURCE_ATTRIBUTE
from tasks.db import formats
from tasks.db.arguments import checked_time
from tasks.db.database import Statements
from tasks.journal import append_lock, browsing, entries, merges, originals, tombstones
from tasks.journal.segments import OnDamaged
from tasks.journal.stored_text import JournalRow, device_mark
from tasks.projection import discards
from tasks.queries import stored_events
from tasks.queries.event_filter import Filter
from tasks.runtime.service import Service

_ERASED = re.compile(
    rb'\{"projections_erased":"([0-9a-f]{32})"(?:,"readmitted_at":"([0-9TZ:.+-]{20,32})"(,"inactive":true)?)?\}'
)
READER_SECONDS = 3600  # How long whoever reads the export may pause.


def lines(service: Service, chosen: Filter, on_damaged: OnDamaged, anonymiser: Anonymiser | None) -> Iterator[bytes]:
    """The lines of an export, read from one snapshot.

    - A full export that is not anonymised starts with the digests of the erased keys.
    - An event is wrapped in a carrier if it was discarded, has a CloudEvents source, came with a user's token, or would
      be read differently today.
    - Merges into erased users come last. If one came before the void or merge that overrules it, the copy would erase
      the merged user.

    Rejected messages and conflicts are left out, and erased versions show as gaps in the copy.
    """
    parser, last = service.registry.parser, list[bytes]()
    with service.database.transaction(snapshot=True, idle=READER_SECONDS) as tx:
        for digest, since, inactive in tombstones.digests(tx) if chosen.is_everything and not anonymiser else ():
            more = {"readmitted_at": since, "inactive": inactive}
            yield encoded({"projections_erased": digest} | {name: value for name, value in more.items() if value})
        discarded = discards.by_position(tx)
        pages = browsing.pages(tx, _positions(service, tx, chosen, on_damaged), on_damaged=on_damaged)
        for event in (one for page in pages for one in page):
            if event.event_type != MOVED:
                try:
                    plain, source = _contents(parser, event, anonymiser)
                except Invalid as invalid:
                    on_damaged(event.position, str(invalid))
                else:
                    attributes = {DISCARDED_BY: ",".join(discarded.get(event.position, ())), SOURCE_ATTRIBUTE: source}
                    attributes[FROM_DEVICE] = device_mark(event.attributes)
                    line = as_exported(_line(parser, plain, {name: text for name, text in attributes.items() if text}))
                    if event.event_type == MERGED and plain.get("into_user_id") == ERASED:
                        last.append(line)
                    else:
                        yield line
    yield from last


def _positions(service: Service, tx: Statements, chosen: Filter, on_damaged: OnDamaged) -> Sequence[int]:
    """The positions of the chosen events, of the correction in effect for each, and of their users' merges."""
    if chosen.is_everything:
        return range(1, entries.head(tx) + 1)
    found = set[int]()
    for page in stored_events.pages(service, tx, chosen, on_damaged):
        found.update(one.position for pair in page for one in pair if one)
        found.update(merges.positions_with_voids(tx, {event.ordering_key for event, _ in page}))
    return sorted(found)


def _contents(parser: Parser, event: JournalRow, anonymiser: Anonymiser | None) -> tuple[dict[str, Any], str | None]:
    """The event's fields and its CloudEvents source, anonymised if that was asked for."""
    plain, source = as_object(exact_value_of(event.text)) | {"event_type": event.event_type}, originals.source(event)
    if anonymiser is None:
        return plain, source
    if event.event_type == VOIDED and plain.get("user_id") is None:  # Anonymising may drop the key's field.
        plain["ordering_key"] = parser.named_key(VOIDED, event.text) or event.ordering_key
    return anonymiser.event(plain), anonymiser.pseudonym(source)


def _line(parser: Parser, plain: dict[str, Any], attributes: dict[str, str]) -> bytes:
    """The plain event, or a carrier around it if the copy needs attributes to read it in the same way."""
    data = encoded(plain)
    with suppress(Invalid):
        if not parser.parse(Message(data)).rewritten:
            return encoded({"data": msgspec.Raw(data), "attributes": attributes}) if attributes else data
    return encoded({"data": msgspec.Raw(data), "attributes": attributes | {ALREADY_READ: VERBATIM}})


def importing(
    service: Service | None, batches: Iterable[list[Message]], history: bool = False
) -> Iterator[list[Message]]:
    """Mark the messages as imported, and take out an export's lines for erased keys.

    Those lines become tombstones, unless `service` is None, as in a dry run.
    """
    for batch in batches:
        for message in batch:
            message.imported, message.history = True, history
        if batch and _ERASED.fullmatch(batch[0].data):  # An export starts with these lines.
            found = [line for message in batch if (line := _ERASED.fullmatch(message.data))]
            digests = dict(map(_tombstone, found))
            batch[:] = [message for message in batch if not _ERASED.fullmatch(message.data)]
            if service:
                with service.database.transaction() as tx:
                    locked = append_lock.lock(service, tx)
                    tombstones.add_finished(tx, digests, (line[1].decode() for line in found if line[3]))
                    if any(digests.values()):
                        formats.require(tx, "an erased user was readmitted")
                    locked.has_tombstones = True
                    locked.save(tx)
        yield batch


def _tombstone(line: re.Match[bytes]) -> tuple[str, datetime | None]:
    since = checked_time(Calendar(), "readmitted_at", line[2].decode()) if line[2] else None
    return line[1].decode(), since
