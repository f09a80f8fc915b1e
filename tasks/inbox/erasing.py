"""Erasing a key's entries. They go through the append, which drops their events and so opens no gap."""

from collections.abc import Iterator
from contextlib import suppress

from models.events.keys import user_key, user_of
from models.events.parsed import ParsedBatch
from tasks.inbox import entries
from tasks.inbox.moving import Mover, Taken
from tasks.ingest import intake, sifting
from tasks.ingest.waiting import keys_of
from tasks.runtime.service import Service


def erase(service: Service, key: str) -> int:
    """The key has its tombstone. Returns the number of its entries that are gone.

    An entry that also holds something that must be kept, such as another user's event, is marked and left in its turn.
    """
    database, cursor, count = service.database, entries.Cursor(), 0
    while cursor.unread is not None:
        page, following = entries.read(database, cursor)
        if not page:
            break
        batch = intake.parse(service, page)
        valid, invalid, _ = sifting.sift(database, service.registry.parser, batch.valid, batch.invalid)
        own = set(_naming(service, batch, key))
        kept = own & {*(one.message.index for one in valid), *(one.message.index for one in invalid)}
        with suppress(Taken):  # Then the page is read again.
            if gone := [one for one in page if one.index in own and one.index not in kept]:
                Mover(service).append(gone)
            if kept:
                entries.mark_erased(database, kept, key)
            cursor, count = following, count + len(gone)
    return count


def _naming(service: Service, batch: ParsedBatch, key: str) -> Iterator[int]:
    for one in batch.valid:
        stray = service.registry.parser.stray_user(one)
        if key in keys_of(one) or (stray and key == user_key(stray)):
            yield one.message.index
    yield from (one.message.index for one in batch.invalid if user_of(key) in one.user_ids)
