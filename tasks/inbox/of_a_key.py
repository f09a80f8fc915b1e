"""The entries that concern one person or key, for an export and an erasure."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Set
from contextlib import suppress

from models.events.keys import user_key, user_of
from models.events.message import Message
from models.events.owners import Owners
from models.events.parsed import ParsedBatch
from models.events.parsing import NO_CLOCK, Parser
from tasks.db.database import Statements
from tasks.inbox import entries
from tasks.inbox.moving import EntriesGone, Mover
from tasks.ingest import erased_users, intake
from tasks.ingest.waiting import keys_of
from tasks.runtime.service import Service


def held_on(tx: Statements, parser: Parser, keys: Collection[str]) -> Iterator[tuple[Message, bool]]:
    """Each entry that names one of these keys, and whether it also names another user."""
    for page in entries.pages(tx):
        named = _keys_by_entry(parser, parser.parse_all(page, NO_CLOCK))
        for entry in page:
            if not (own := named[entry.index]).isdisjoint(keys):
                yield entry, any(map(user_of, own.difference(keys)))


class Watch:
    """Collects the keys that inbox entries name. Each call reads only the entries committed since the last."""

    def __init__(self, parser: Parser, owners: Owners) -> None:
        self._parser, self._owners, self._cursor, self._keys = parser, owners, entries.Cursor(), set[str]()

    def named(self, tx: Statements) -> set[str]:
        while True:
            page, self._cursor = entries.read(tx, self._cursor)
            batch = self._parser.parse_all(page, NO_CLOCK)
            others = (one for one in batch.valid if user_of(one.ordering_key) is None)
            users = (self._owners.of_event(one.event_type, one.text, one.message.attributes) for one in others)
            self._keys.update(map(user_key, filter(None, users)), *_keys_by_entry(self._parser, batch).values())
            if self._cursor.unread is None:
                return self._keys


def erase(service: Service, keys: Set[str]) -> int:
    """Remove the entries of keys that already have tombstones, and return how many were removed.

    The entries go through the append, which drops their events without opening a gap. An entry that also holds
    something to keep, such as another user's event, is only marked, and is moved in its usual order.
    """
    database, parser, count = service.database, service.registry.parser, 0
    while True:
        with suppress(EntriesGone):  # Then the entries are read again.
            for page in filter(None, entries.pages(database)):
                named = _keys_by_entry(parser, batch := intake.parse(service, page))
                valid, invalid, _ = erased_users.sift(database, parser, batch.valid, batch.invalid)
                own = {index for index in named if named[index] & keys}
                kept = own & {*(one.message.index for one in valid), *(one.message.index for one in invalid)}
                for key in {key for index in kept for key in named[index] & keys}:
                    entries.mark_erased(database, [index for index in kept if key in named[index]], key)
                if gone := [one for one in page if one.index in own and one.index not in kept]:
                    Mover(service).append(gone)
                    count += len(gone)
            return count


def _keys_by_entry(parser: Parser, batch: ParsedBatch) -> dict[int, set[str]]:
    named = defaultdict[int, set[str]](set)
    for one in batch.valid:
        stray = parser.stray_user(one)
        named[one.message.index].update(keys_of(one), [user_key(stray)] if stray else ())
    for rejection in batch.invalid:
        named[rejection.message.index].update(map(user_key, rejection.user_ids))
    return named
