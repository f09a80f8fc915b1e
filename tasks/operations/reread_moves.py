"""Planning a reread that changes events' keys: corrections follow their targets, and no move may cause a conflict."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from models.errors import Invalid
from models.events.devices import can_repeat
from models.events.documents import as_object, encoded, exact_value_of
from models.events.envelope import RESERVED
from models.events.message import Message
from models.events.parsed import ALREADY_READ, Parsed
from models.events.parsing import Parser
from models.events.sameness import content_of
from models.events.sources import source_of
from tasks.db.database import Transaction
from tasks.ingest import erased_users
from tasks.ingest.merges import rekey
from tasks.journal import browsing, corrections, lookup, merges
from tasks.journal.stored_text import JournalRow

Change = tuple[JournalRow, Parsed]
_Place = tuple[str, str]  # An ordering key and an event's id.


@dataclass
class Plan:
    """What happens to each event, by position. `staying` has the reason why an event is left unchanged."""

    replaced: dict[int, Change] = field(default_factory=dict)
    erased: dict[int, Change] = field(default_factory=dict)
    duplicates: dict[int, Change] = field(default_factory=dict)
    staying: dict[int, str] = field(default_factory=dict)

    @property
    def changes(self) -> list[Change]:
        return [*self.replaced.values(), *self.erased.values(), *self.duplicates.values()]


def plan(tx: Transaction, parser: Parser, page: Sequence[Change]) -> Plan:
    """Plan a page of changes. It skips an event that changed after it was read, such as a correction that has moved."""
    now = {one.position: one for one in browsing.at(tx, [old.position for old, _ in page])}
    page = [(now[old.position], new) for old, new in page if old.position in now and now[old.position].text == old.text]
    rekey(tx, [new for _, new in page])
    found, leaving = Plan(), defaultdict[_Place, list[Change]](list)
    for old, new in _without_parted_corrections(tx, parser, page, found):
        if _moves(parser, old, new) or (new.target_id and not old.event_type.startswith(RESERVED)):
            leaving[old.ordering_key, old.event_id].append((old, new))
        else:
            found.replaced[old.position], new.position = (old, new), old.position
    for new in erased_users.dropped(tx, parser, [new for _, new in found.replaced.values()]):
        found.erased[new.position] = found.replaced.pop(new.position)
    _move(tx, parser, _with_followers(tx, parser, leaving, found), found)
    return found


def _named_key(parser: Parser, old: JournalRow) -> str:
    return parser.named_key(old.event_type, old.text) or old.ordering_key


def _moves(parser: Parser, old: JournalRow, new: Parsed) -> bool:
    return (new.ordering_key, new.named_key) != (old.ordering_key, _named_key(parser, old))


def _without_parted_corrections(
    tx: Transaction, parser: Parser, page: Sequence[Change], found: Plan
) -> Iterator[Change]:
    """Leave out the changes that would part a correction from its target, or would void or unvoid a merge."""
    stored = [old.position for old, _ in page if old.event_type.startswith(RESERVED)]
    named = corrections.under_keys(tx, corrections.named_by(tx, stored))
    waiting = {one.position for one in corrections.waiting_at(tx, stored)}
    were = {old.position: (_named_key(parser, old), named[old.position][1]) for old, _ in page if old.position in named}
    keys = {key for key, _ in were.values()} | {new.named_key for _, new in page if new.target_id}
    of_merges = merges.ids_under(tx, keys)
    for old, new in page:
        was, will_be = were.get(old.position), (new.named_key, new.target_id)
        if was != will_be and (was in of_merges or will_be in of_merges):
            found.staying[old.position] = "it would void a merge, or cease to; send that as a new event"
        elif not (was and was[1] == new.target_id and old.position not in waiting and _moves(parser, old, new)):
            yield old, new


def _with_followers(
    tx: Transaction, parser: Parser, leaving: dict[_Place, list[Change]], found: Plan
) -> Iterator[list[Change]]:
    """Groups that move together or not at all: the events that share some corrections, and then those corrections."""
    named, followers, targets = (
        corrections.under_keys(tx, leaving),
        defaultdict(list),
        defaultdict[_Place, set[int]](set),
    )
    for correction in browsing.at(tx, named):
        followers[named[correction.position]].append(correction)
    for one in lookup.identities_under(tx, set(followers)):
        targets[one.ordering_key, one.event_id] |= set() if one.event_type.startswith(RESERVED) else {one.position}
    for place, changes in leaving.items():
        own = [(old, new) for old, new in changes if old.position in targets[place]]
        yield from ([change] for change in changes if change[0].position not in targets[place])
        try:
            yield own and [*own, *_followers(tx, parser, own, targets[place], followers[place])]
        except Invalid as reason:
            found.staying |= {old.position: str(reason) for old, _ in own}


def _followers(
    tx: Transaction, parser: Parser, moving: list[Change], targets: set[int], followers: list[JournalRow]
) -> list[Change]:
    first = moving[0][1]
    following = [(one, _naming(parser, one, first.named_key, first.event.event_id)) for one in followers]
    able = [(old, new) for old, new in following if new]
    rekey(tx, [new for _, new in able])
    together = len(moving) == len(targets) and len({new.ordering_key for _, new in moving}) == 1
    if len(erased_users.dropped(tx, parser, [new for _, new in moving])) == len(moving):
        return able if together else []
    if any(new.target_id for _, new in moving):
        raise Invalid("it has been corrected, and would become a correction; send that as a new event")
    if not together:
        raise Invalid("it shares its corrections with an event of the same id that would not get the same key")
    if len(able) < len(followers):
        raise Invalid("it would get another key than the event of its amendment has")
    return able


def _naming(parser: Parser, correction: JournalRow, key: str, target_id: str) -> Parsed | None:
    """The correction, rewritten to name this key, or None. It prefers today's reading of the original message."""
    with suppress(Invalid):
        today = parser.parse(correction.message)
        if (today.ordering_key, today.target_id) == (key, target_id):
            return today
    with suppress(Invalid):
        parsed = _from_the_text(parser, correction, ordering_key=key, user_id=None, item_id=None)
        return parsed if parsed.ordering_key == key else None
    return None


def _from_the_text(parser: Parser, stored: JournalRow, **changes: str | None) -> Parsed:
    fields = as_object(exact_value_of(stored.text)) | {"event_type": stored.event_type} | changes
    kept = {name: value for name, value in fields.items() if value is not None}
    parsed = parser.parse(Message(encoded(kept), {ALREADY_READ: "true"}))
    parsed.message = stored.message
    return parsed


def _move(tx: Transaction, parser: Parser, planned: Iterator[list[Change]], found: Plan) -> None:
    groups, there = list(planned), defaultdict[_Place, dict[int, Parsed]](dict)
    arriving = [new for group in groups for _, new in group]
    gone = set(map(id, erased_users.dropped(tx, parser, arriving)))
    for stored in lookup.under_keys(tx, {(new.ordering_key, new.event.event_id) for new in arriving}):
        if parsed := _as_it_will_be(parser, stored):
            there[parsed.identity][stored.position] = parsed
    for group in groups:
        try:
            repeated = {old.position for old, new in group if _is_duplicate(old, new, there[new.identity])}
        except Invalid as reason:
            found.staying[group[0][0].position] = str(reason)
            continue
        for old, new in group:
            found.replaced.pop(old.position, None)
            if id(new) in gone:
                found.erased[old.position] = old, new
            elif old.position in repeated:
                found.duplicates[old.position] = old, new
                there[new.identity].pop(old.position, None)
            else:
                found.replaced[old.position] = old, new
                there[new.identity][old.position] = new


def _as_it_will_be(parser: Parser, stored: JournalRow) -> Parsed | None:
    """The event as today's readers read it. A correction, or an event they reject, is read from its stored text."""
    with suppress(Invalid):
        if not stored.event_type.startswith(RESERVED):
            return parser.parse(stored.message)
    with suppress(Invalid):
        return _from_the_text(parser, stored)
    return None


def _is_duplicate(old: JournalRow, new: Parsed, there: dict[int, Parsed]) -> bool:
    """Whether the event repeats one at its new key, by the append's rules. Raises `Invalid` for a conflict."""
    others = [one for position, one in there.items() if position != old.position]
    if others and content_of(new) in map(content_of, others):
        return True
    if any(source_of(one.message) == source_of(new.message) and can_repeat(one.sent_as, new.sent_as) for one in others):
        raise Invalid("it would get the key and event_id of an event with other content")
    return False
