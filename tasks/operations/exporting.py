"""Exporting the journal as JSON Lines that `ingest` takes, and everything that is held on one person."""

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
from models.events.documents import as_object, encoded, exact_value_of, users_named
from models.events.history import as_exported
from models.events.keys import user_of
from models.events.message import Message
from models.events.parsed import ALREADY_READ, DISCARDED_BY, VERBATIM
from models.events.parsing import Parser
from models.events.sources import SOURCE_ATTRIBUTE
from tasks.audit import actions
from tasks.db import formats
from tasks.db.arguments import checked_time, named
from tasks.db.database import Statements
from tasks.db.errors import NotFound
from tasks.derived import records as derived
from tasks.inbox import of_a_key as inbox
from tasks.ingest import quarantine
from tasks.journal import aliases, append_lock, browsing, entries, merges, originals, tombstones
from tasks.journal.segments import OnDamaged
from tasks.journal.selection import with_message
from tasks.journal.stored_text import JournalRow, device_mark
from tasks.projection import dead_letters, discards, projector_state
from tasks.queries import stored_events
from tasks.queries.event_filter import Filter
from tasks.runtime.extension import extensions_of
from tasks.runtime.service import Service

_ERASED = re.compile(
    rb'\{"projections_erased":"([0-9a-f]{32})"(?:,"readmitted_at":"([0-9TZ:.+-]{20,32})"(,"inactive":true)?)?\}'
)
_WITHHELD = "(withheld, because it also names someone else)"
_READER_SECONDS = 3600  # How long whoever reads the export may pause.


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
    with service.database.transaction(snapshot=True, idle=_READER_SECONDS) as tx:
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


def of_person(service: Service, key: str) -> dict[str, Any]:
    held = held_on(service, key)
    if not any(found for name, found in held.items() if name != "user_ids"):
        raise NotFound(f"the service holds nothing on {named(key)}")
    actions.record_export(service, ordering_key=key)
    return held


def held_on(service: Service, key: str) -> dict[str, Any]:
    with service.database.transaction(snapshot=True, idle=_READER_SECONDS) as tx:
        keys = aliases.of_person(tx, key)
        users = [user_of(one) for one in keys]
        pages = stored_events.pages(service, tx, Filter(ordering_key=key))
        held: dict[str, Any] = {
            "events": [_as_sent(service, one, users) for page in pages for one in page],
            "rows": _rows(tx, keys),
            "dead_letters": [_without_digest(one) for one in dead_letters.of_keys(tx, keys)],
            "rejected": [_own_part(one, users) for one in quarantine.rejected_of(tx, users)],
            "inbox": [
                {"recorded_at": entry.published_at, "event": _WITHHELD if is_shared else entry.data.decode()}
                for entry, is_shared in inbox.held_on(tx, service.registry.parser, keys)
            ],
        }
        for extension in extensions_of(service):
            held |= extension.held_on(tx, keys)
    return {"user_ids": users, **held}


def _as_sent(service: Service, found: stored_events.Found, users: list[str | None]) -> stored_events.SentEvent:
    """The event as it was sent. The text of a merge that is not in effect is withheld, since it names someone else."""
    sent = stored_events.as_sent(service, found)
    if sent["event_type"] == MERGED and not set(users_named(sent["plain"].encode())) <= set(users):
        return sent | {"plain": _WITHHELD, "original": _WITHHELD, "attributes": {}}
    return sent


def _own_part(rejected: dict[str, Any], users: list[str | None]) -> dict[str, Any]:
    """Withhold the content of a rejected message that also names other people."""
    if (own := [one for one in rejected["user_ids"] if one in users]) != rejected["user_ids"]:
        rejected |= {"user_ids": own, "reason": _WITHHELD, "data": _WITHHELD.encode(), "attributes": None}
    return _without_digest(rejected)


def _rows(tx: Statements, keys: list[str]) -> dict[str, list[dict[str, Any]]]:
    ids = [user_of(key) for key in keys]
    tables = [table for one in projector_state.of_all(tx).values() for table in one.tables_of(keys[0]).items()]
    tables += derived.owners_of(tx, keys[0]).items()
    found = {
        name: tx.records(f'SELECT * FROM "{name}" WHERE "{column}" = ANY(%s::text[])', [ids]) for name, column in tables
    }
    return {name: rows for name, rows in sorted(found.items()) if rows}


def _without_digest(record: dict[str, Any]) -> dict[str, Any]:
    return with_message({name: value for name, value in record.items() if name != "digest"})
