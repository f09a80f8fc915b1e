"""Finding the people who have had no event since a cutoff, and leaving their tombstones.

An event counts as activity from when it occurred or when it arrived, whichever is later, since a device's clock may be
years behind. An imported event counts from when it occurred. In doubt a person is active: an entry in the inbox, an
event in a damaged segment, and a recent rejected message or conflict that shows no older time all count.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from models.errors import Invalid
from models.events.owners import Owners
from tasks.db import formats
from tasks.db.arrays import chunks
from tasks.db.database import Statements
from tasks.db.errors import BadRequest
from tasks.inbox.of_a_key import Watch
from tasks.ingest import erased_users, quarantine
from tasks.journal import activity, aliases, append_lock, browsing, entries, strays, tombstones
from tasks.journal.imports import Imported
from tasks.journal.segments import DAMAGED
from tasks.journal.stored_text import JournalRow
from tasks.operations.removal import ROUND
from tasks.runtime.service import Service

INACTIVITY = "inactivity"  # The `part_of` of these tombstones.
_PAGE = 1000  # Users.
_SNAPSHOT_SECONDS = 120


def cutoff(service: Service, days: float) -> datetime:
    if not 0 < days <= 36_500:
        raise BadRequest("the number of days must be above 0, and at most 36,500")
    return service.now() - timedelta(days=days)


@dataclass
class Search:
    service: Service
    cutoff: datetime
    trusts_clocks: bool = False  # Every event counts from when it occurred.
    imported_before: datetime | None = None  # A later import counts from its arrival, since it may not be complete.
    late: set[str] = field(default_factory=set)  # People who were spared for an old event that arrived lately.
    unreadable: set[str] = field(default_factory=set)  # People who were spared for an event that cannot be read.

    def __post_init__(self) -> None:
        self._imported = Imported(self.service.database, self.imported_before)
        self._named = Owners(self.service.registry.parser.types, any_key=True)

    def all(self) -> list[str]:
        return self.inactive([key for suspects, _ in self.pages("") for key in suspects])

    def pages(self, after: str) -> Iterator[tuple[list[str], dict[str, int]]]:
        """Yield a page of users at a time: those whose latest event looks inactive, and each user's latest position."""
        while True:
            with self.service.database.transaction(snapshot=True) as tx:
                keys, active, positions = activity.users_after(tx, after, _PAGE), set[str](), dict[str, int]()
                for event in activity.latest(tx, keys):
                    positions[key := event.ordering_key] = event.position
                    active.update([key] if self._counts(event, key) else ())
            if not keys:
                return
            yield [key for key in keys if key not in active], positions
            after = keys[-1]

    def inactive(self, people: Sequence[str]) -> list[str]:
        """The people, among these, who are inactive according to all their events."""
        return [key for some in chunks(people, ROUND) for key in self._check(some)[0]]

    def leave_tombstones(self, people: Sequence[str]) -> list[str]:
        """Add tombstones for the people who are still inactive under the append lock, and return those people."""
        service, left = self.service, list[str]()
        for some in chunks(people, ROUND):
            inactive, seen, inbox = self._check(some)
            if not inactive:
                continue
            with service.database.transaction() as tx:
                locked = append_lock.lock(service, tx)
                owners = aliases.of_people(tx, inactive)
                active = activity.since(tx, owners, seen) | self._outside_the_journal(tx, owners, inbox)
                active |= strays.of_keys(tx, self._named, owners, after=seen).keys()
                spared = {owners[key] for key in active}
                if chosen := [key for key in inactive if owners[key] == key and key not in spared]:
                    formats.require(tx, "inactive people were erased, and may come back")
                    tombstones.add(tx, locked, chosen, INACTIVITY, self.cutoff)
                    locked.save(tx)
            left += chosen
        return left

    def _check(self, people: Sequence[str]) -> tuple[list[str], int, Watch]:
        """The inactive people among these, the journal's position at the check, and the watch on the inbox."""
        parser = self.service.registry.parser
        with self.service.database.transaction(snapshot=True, idle=_SNAPSHOT_SECONDS) as tx:
            owners, seen, inbox = aliases.of_people(tx, people), entries.head(tx), Watch(parser, self._named)
            active = {owners[key] for key in self._outside_the_journal(tx, owners, inbox)}
            for event in activity.every(tx, owners, seen):
                if (person := owners[event.ordering_key]) not in active and self._counts(event, person):
                    active.add(person)
            left = [key for key in owners if owners[key] not in active]
            for key, positions in strays.of_keys(tx, self._named, left).items():
                if any(self._counts(one, owners[key]) for one in browsing.at(tx, positions)):
                    active.add(owners[key])
        return [key for key in people if owners[key] == key and key not in active], seen, inbox

    def _outside_the_journal(self, tx: Statements, keys: Collection[str], inbox: Watch) -> set[str]:
        """The keys that are already erased, have an entry in the inbox, or have a recent message in quarantine."""
        found = tombstones.erased(tx, keys) | inbox.named(tx)
        for message, senders in quarantine.recent(tx, keys, self.cutoff):
            if not (time := erased_users.time_in(self.service.registry.parser, message)) or time >= self.cutoff:
                found.update(senders)
        return found.intersection(keys)

    def _counts(self, event: JournalRow, person: str) -> bool:
        """Whether the event shows that the person has been active since the cutoff."""
        try:
            occurred_at = self.service.registry.parser.codec.envelope(event.event_type, event.text).occurred_at
        except Invalid:
            if event.event_type == DAMAGED or event.received_at >= self.cutoff:
                self.unreadable.add(person)
                return True
            return False
        if occurred_at >= self.cutoff:
            return True
        if is_late := event.received_at >= self.cutoff and not (self.trusts_clocks or event.position in self._imported):
            self.late.add(person)
        return is_late
