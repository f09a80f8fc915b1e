"""Checking the engine's records of some ordering keys against their events, and repairing the records.

A repair leaves a marked entry under each key that it changes, so every projector refolds that key, as after a merge.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from operator import attrgetter
from sys import intern

from models.errors import Invalid
from models.events.corrections import AMENDED, MERGED, MOVED, VOIDED
from models.events.devices import FROM_DEVICE, may_correct
from models.events.documents import content_in, fields_of
from models.events.envelope import RESERVED
from models.events.keys import ordering_key_in
from models.events.message import Message
from models.events.parsed import ALREADY_READ, VERBATIM, Parsed, ParsedBatch
from models.events.parsing import Parser
from models.events.sameness import Arrivals, identity_of
from models.quantities import counted
from tasks.db import formats
from tasks.db.database import Statements, Transaction
from tasks.ingest import inline, intake, quarantine
from tasks.ingest.admission import Admission
from tasks.journal import (
    aliases,
    append_lock,
    audit,
    browsing,
    corrections,
    entries,
    expiries,
    gaps,
    lookup,
    merges,
    originals,
    packing,
    survey,
    tombstones,
)
from tasks.journal.stored_text import JournalRow, device_mark
from tasks.operations import erasure, expiring
from tasks.projection import lanes
from tasks.refold.journal_checks import Fault
from tasks.runtime.extension import extensions_of
from tasks.runtime.service import Service

_ROUNDS = 5  # One repair can reveal another fault, as when an event moves to a key that already has it.


class Audit:
    """Finds and repairs the faults of some keys. The transaction must be a snapshot, or hold the append lock."""

    def __init__(self, tx: Statements, parser: Parser, keys: Collection[str]) -> None:
        self._tx, self._parser = tx, parser
        self.faults: list[Fault] = []
        self.to_erase: set[str] = set()
        self.suspects: set[str] = set()  # Keys whose aliases are wrong, or whose events are under another key.
        self.to_refold: set[str] = set()
        self._unmarked: list[int] = []
        self._misplaced_merges: dict[int, str] = {}
        self._to_record: dict[int, Parsed | None] = {}
        self._to_link: set[tuple[str, str]] = set()
        self._repeats: list[int] = []
        self._conflicts: list[Parsed] = []
        self._lost_versions: set[gaps.Version] = set()
        self._recounted: set[int] = set()  # The events that count differently afterwards.

        self._positions = defaultdict[tuple[str, str], list[int]](list)  # By key and id.
        self._named = Counter[tuple[str, str]]()  # Counts of events, by their stored key and their original key.
        self._types: dict[int, str] = {}
        self._reserved: dict[int, audit.Stored] = {}
        self._last_mark: dict[str, int] = {}
        self._policy, self._expiring = expiring.policy_of(parser.codec), dict[int, str]()
        self._scanned = expiries.scanned(tx, expiring.as_text(self._policy)) or 0
        keys = self._not_erased(keys) - audit.with_damage(tx, keys)  # The check of the archive names the segment.
        for event in audit.events_of(tx, keys):
            self._note(event)
        self._slots = audit.wrong_slots(tx, keys)
        for key in self._slots:
            self._found(key, "some of its events are in another slot than its own")
        self._check_merges(keys)
        self._check_keys()
        self._check_corrections(keys)
        self._check_repeats()
        self._unplanned = self._expiring.keys() - expiries.planned(tx, self._expiring) if self._expiring else set()
        for position in sorted(self._unplanned):
            self._found(self._expiring[position], f"the redaction of the event at position {position} is not planned")

    def _found(self, key: str, text: str) -> None:
        self.faults.append(Fault(key, text))
        self.to_refold.add(key)

    def _found_erased(self, key: str, text: str) -> None:
        self.faults.append(Fault(key, text))
        self.to_erase.add(key)

    def _not_erased(self, keys: Collection[str]) -> set[str]:
        if erased := tombstones.erased(self._tx, keys):
            finished, known = erased.difference(tombstones.unfinished(self._tx)), aliases.of_keys(self._tx, erased)
            merged = {key for key in finished if known.resolved(key) != key}
            for key in sorted(survey.known_keys(self._tx, finished) | merged):
                self._found_erased(key, "it was erased, but its events are still stored")
        return set(keys) - erased

    def _note(self, event: audit.Stored) -> None:
        key = event.ordering_key
        if event.refolds:
            self._last_mark[key] = max(event.position, self._last_mark.get(key, 0))
        if event.event_type.startswith(RESERVED):
            self._reserved[event.position] = event
        if event.event_type == MOVED:
            return
        if event.position <= self._scanned and expiring.will_lose_a_field(self._parser.codec, self._policy, event):
            self._expiring[event.position] = key
        self._positions[key, event.event_id].append(event.position)
        self._types[event.position] = intern(event.event_type)
        named = self._parser.named_key(event.event_type, event.text) or key
        if event.event_type != MERGED:
            self._named[key, named if named != key and self._is_certain(event, named) else key] += 1
        elif named != key:
            self._found(key, f"it has the merge of {named}, at position {event.position}")
            self._misplaced_merges[event.position] = named

    def _is_certain(self, event: audit.Stored, named: str) -> bool:
        """Whether the event certainly belongs under `named`.

        If it may have been keyed by another version of its class, moving it is left to `events reread`.
        """
        is_same_kind = named.partition(":")[0] == event.ordering_key.partition(":")[0]
        with suppress(Invalid):
            if is_same_kind and event.event_type in self._parser.codec.classes:
                return named == ordering_key_in(fields_of(event.text))
        return False

    def _check_merges(self, keys: Collection[str]) -> None:
        known = aliases.of_keys(self._tx, keys)
        merged = {one.ordering_key for one in self._reserved.values() if one.event_type == MERGED}
        if merged := merged.union(key for key in keys if known.resolved(key) != key):
            plan = merges.plan(self._tx, self._parser, merged)
            for key in sorted(merged & plan.people.to_erase):
                self._found_erased(key, "it is merged into an erased user, but was not erased")
            for key in sorted(merged & plan.changed.keys() - self.to_erase):
                self.faults.append(Fault(key, f"it is recorded as {plan.before[key]}, should be {plan.after[key]}"))
                self.suspects.add(key)

    def _check_keys(self) -> None:
        known = aliases.of_keys(self._tx, {key for pair in self._named for key in pair})
        for (key, sender), events in self._named.items():
            if key != (owner := known.resolved(sender)):
                self.faults.append(Fault(key, f"it has {counted(events, 'event')} of {owner}"))
                self.suspects |= {key, sender, owner}

    def _check_corrections(self, keys: Collection[str]) -> None:
        links = audit.links(self._tx, keys)
        for position, event in sorted(self._reserved.items()):
            key, link, parsed = event.ordering_key, links.get(position), self._as_correction(event)
            if not (link or parsed or event.event_type == MOVED):  # The first release stored it without reading it.
                continue
            what = f"the {event.event_type} at position {position}"
            if not event.refolds:
                self._found(key, f"{what} is not marked")
                self._unmarked.append(position)
            if event.event_type in (VOIDED, AMENDED):
                links.pop(position, None)
                kind = event.event_type == VOIDED, device_mark(event.attributes)
                right = parsed and (key, parsed.target_id or "", parsed.event.time_stamp, *kind)
                if right and (not link or link[:5] != right):
                    self._found(key, f"{what} is {'recorded wrongly' if link else 'not recorded'}")
                    self._to_record[position] = parsed
                    self._recounted.update(self._positions.get(right[:2], ()), link.targets if link else ())
                elif link:
                    self._check_targets(what, position, link)
        for position, link in links.items():
            self._found(link.ordering_key, f"it has no correction at position {position}, but one is recorded")
            self._to_record[position] = None
            self._recounted.update(link.targets)

    def _as_correction(self, event: audit.Stored) -> Parsed | None:
        with suppress(Invalid):
            attributes = {"event_type": event.event_type, ALREADY_READ: VERBATIM}
            attributes[FROM_DEVICE] = device_mark(event.attributes) or ""
            parsed = self._parser.parse(Message(event.text.encode(), attributes, imported=True))
            parsed.ordering_key = event.ordering_key
            return parsed
        return None

    def _check_targets(self, what: str, position: int, link: audit.Link) -> None:
        key, named = link.ordering_key, self._positions.get(link[:2], ())
        allowed = (one for one in named if may_correct(link.device_mark, self._types[one]))
        if (right := sorted(one for one in allowed if one not in self._reserved)) != link.targets:
            self._found(key, f"{what} is linked to the positions {link.targets}, should be {right}")
            self._to_link.add(link[:2])
            self._recounted.update(right, link.targets)
        elif right and right[-1] > max(position, self._last_mark.get(key, 0)):
            self._found(key, f"the event at position {right[-1]} is not marked, though {what} names it")

    def _check_repeats(self) -> None:
        """Find events that the append should have refused as duplicates or conflicts of an earlier event."""
        alike = {pair: list[JournalRow]() for pair, positions in self._positions.items() if len(positions) > 1}
        for event in browsing.at(self._tx, (at for pair in alike for at in self._positions[pair])):
            alike[event.ordering_key, event.event_id].append(event)
        for (key, event_id), events in alike.items():
            found = Arrivals().sort_out(self._as_sent(events))
            self._conflicts += [parsed for parsed, _ in found.conflicts]
            for parsed, first in [*found.duplicates, *found.conflicts]:
                assert first
                if identity_of(parsed) != identity_of(first) and content_in(parsed.text) != content_in(first.text):
                    continue  # They differ in a field that today's class lacks, but that counted when they arrived.
                self._found(key, f"the event at position {parsed.position} repeats the one at {first.position}")
                self._repeats.append(parsed.position)
                self._to_link.add((key, event_id))
                self._recounted |= {parsed.position, first.position}
                self._lost_versions |= {*gaps.versions_of([parsed.event])} - {*gaps.versions_of([first.event])}

    def _as_sent(self, events: Collection[JournalRow]) -> Iterator[Parsed]:
        """Parse the events in order, leaving out those that cannot be read or whose original key is unknown."""
        for one in sorted(events, key=attrgetter("position")):
            named = self._parser.named_key(one.event_type, one.text) or ""
            with suppress(Invalid):
                if one.ordering_key in (named, aliases.resolved(self._tx, named)):
                    event = self._parser.codec.decode(one.event_type, one.text)
                    yield Parsed(one.message, one.text, one.event_type, named, event, position=one.position)

    def mend(self, service: Service, tx: Transaction) -> None:
        """Repair everything but erasures and moves between users, which need transactions of their own."""
        before = {one.position: (one.event_id, one.ordering_key) for one in lookup.identities(tx, self._recounted)}
        audit.set_slots(tx, self._slots)
        audit.set_keys(tx, self._misplaced_merges)
        audit.mark(tx, self._unmarked)
        expiries.look_again(tx, self._unplanned)
        corrections.forget(tx, self._to_record)
        corrections.record(tx, {position: one for position, one in self._to_record.items() if one})
        originals.replace(tx, {}, self._repeats)
        quarantine.keep_conflicts(tx, self._conflicts)
        gaps.erase(tx, self._lost_versions)
        corrections.link(tx, self._to_link)
        for extension in extensions_of(service):
            extension.on_rewrite(service, tx, before)
        self.to_refold.update(self._misplaced_merges.values())


def check(service: Service, keys: Collection[str], *, repair: bool) -> list[Fault]:
    with service.database.transaction(snapshot=True) as tx:
        faults = Audit(tx, service.registry.parser, keys).faults
    if repair and faults:
        left = _repair(service, {fault.key for fault in faults if fault.key})
        for fault in faults:
            fault.mended = fault.key not in left
    return faults


def _repair(service: Service, keys: set[str]) -> set[str | None]:
    """Repair the keys, and return those that still have a fault."""
    for rounds_left in reversed(range(_ROUNDS)):
        now = service.now()
        with service.database.transaction(idle=inline.idle_limit(service)) as tx:
            locked = append_lock.lock(service, tx)
            tx.advisory_lock(packing.LOCK, wait=True)
            if not (found := Audit(tx, service.registry.parser, keys)).faults or not rounds_left:
                break
            if found.to_refold:
                formats.require(tx, "the journal was repaired")
                found.mend(service, tx)
                Admission(service, ParsedBatch(now)).refold(tx, locked, found.to_refold)
        for key in [one for own in found.to_erase for one in erasure.leave_tombstone(service, own)]:
            erasure.finish(service, key)
        keys |= found.to_refold | aliases.of_people(service.database, found.suspects).keys()
        if suspects := found.suspects - tombstones.erased(service.database, found.suspects):
            intake.mend_merges(service, suspects)
            keys |= aliases.of_people(service.database, suspects).keys()
    head = entries.head(service.database)
    for projector in service.registry.with_rows():
        lanes.catch_up(service, projector, keys, head)
    return {fault.key for fault in found.faults}
