"""Telling new events from duplicates and conflicts of stored ones. The caller holds the append lock."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from models.errors import Invalid
from models.events.codec import Codec
from models.events.corrections import ERASED, INACTIVE, Merged
from models.events.devices import SentAs, can_repeat
from models.events.notices import SHARED_ID
from models.events.parsed import Parsed
from models.events.parsing import Parser
from models.events.redacted_messages import event_without
from models.events.redaction import as_compared, redacted_from
from models.events.sameness import Arrivals, SortedArrivals, content_of, identity_of, stored_content
from models.events.sources import source_of
from tasks.db import formats
from tasks.db.database import Transaction
from tasks.journal import aliases, lookup
from tasks.journal.stored_text import JournalRow

_ELSEWHERE = 3  # The most events of other keys that are compared with a new event that has their id.
_REDACTED = 10  # The most redacted events compared for one key and id. A sender can forge the mark on any number.


def sort_out(tx: Transaction, parser: Parser, valid: list[Parsed]) -> SortedArrivals:
    """Sort the events into new ones, which keep their order, duplicates and conflicts."""
    ids = lookup.known_ids(tx, {parsed.event.event_id for parsed in valid})
    known = [parsed for parsed in valid if parsed.event.event_id in ids] if ids else []
    same, other = _against_the_stored(tx, parser, known) if known else (set(), set())
    repeats = same | other
    found = Arrivals().sort_out([one for one in valid if id(one) not in repeats] if repeats else valid)
    for parsed in known:
        if id(parsed) in repeats:
            (found.duplicates if id(parsed) in same else found.conflicts).append((parsed, None))
        else:
            parsed.notices += (SHARED_ID,)
    if any(SHARED_ID in parsed.notices for parsed in found.new if parsed.notices):
        formats.require(tx, "two events have the same event_id")
    return found


def _against_the_stored(tx: Transaction, parser: Parser, events: list[Parsed]) -> tuple[set[int], set[int]]:
    """The Python `id()`s of the duplicates, and of the events with the key, id and source of a stored event."""
    same, other, places = set[int](), set[int](), _places(tx, events)
    by_text = _Index(lambda one: (one.sent_as, one.text), events)
    by_content, by_identity = _Index(content_of), _Index(identity_of)  # Only of events that are no exact copies.
    sent_to, redacted = dict(places), Counter[tuple[str, str]]()
    for stored in lookup.under_keys(tx, set(places)):
        same.update(by_text.take((stored.sent_as, stored.text)))
        left = [one for one in places.pop((stored.ordering_key, stored.event_id), ()) if id(one) not in same]
        if names := redacted_from(stored.event_type, stored.text):
            redacted[place := (stored.ordering_key, stored.event_id)] += 1
            if redacted[place] <= _REDACTED:
                same.update(_redelivered(parser.codec, stored, names, sent_to[place]))
        by_content.add(left)
        by_identity.add(left)
        if stored.event_id in by_content.event_ids:
            same.update(by_content.take(stored_content(parser.codec, stored.sent_as, stored.text)))
            key = parser.named_key(stored.event_type, stored.text) or stored.ordering_key
            if (identity := (key, stored.event_id, source_of(stored.message))) in by_identity.events:
                same.update(by_content.take(_as_read_today(parser, stored)))
                rivals = [one for one in by_identity.events[identity] if can_repeat(stored.sent_as, one.sent_as)]
                same.update(id(one) for one in rivals if _is_same_merge(parser, stored, one))
                other.update(map(id, rivals))
    # The same message may lie under another key, if it was read with other classes, readers or settings.
    by_bytes = _Index(lambda one: one.message.data, (one for one in events if id(one) not in same))
    for stored in lookup.with_ids(tx, by_bytes.event_ids, _ELSEWHERE):
        if alike := by_bytes.events.get(stored.message.data):
            same.update(_Index(content_of, alike).take(_as_read_today(parser, stored)))
    return same, other


def _redelivered(codec: Codec, stored: JournalRow, names: list[str], sent: list[Parsed]) -> Iterator[int]:
    """Yield the `id()` of each sent event that equals a redacted one. A conflicting event is redacted too."""

    def content(sent_as: SentAs, text: str) -> Hashable:
        return stored_content(codec, sent_as, as_compared(codec, sent_as.event_type, text, names))

    kept = content(stored.sent_as, stored.text)
    for one in sent:
        if kept is not None and content(one.sent_as, one.text) == kept:
            yield id(one)
        elif can_repeat(stored.sent_as, one.sent_as) and source_of(one.message) == source_of(stored.message):
            with suppress(Invalid):
                if cleaned := event_without(codec, one.event_type, one.text, one.message, names):
                    text = cleaned.message.data.decode()
                    one.event, one.text, one.rewritten = codec.decode(one.event_type, text), text, False
                    one.message = replace(one.message, data=cleaned.message.data, attributes=cleaned.message.attributes)


def _is_same_merge(parser: Parser, stored: JournalRow, sent: Parsed) -> bool:
    """Whether two merges may be the same, given that a merge into an erased user has lost that user's id."""
    with suppress(Invalid):
        if isinstance(sent.event, Merged) and stored.event_type == sent.event_type:
            kept = parser.codec.decode(stored.event_type, stored.text)
            return isinstance(kept, Merged) and bool({ERASED, INACTIVE} & {kept.into_user_id, sent.event.into_user_id})
    return False


class _Index:
    def __init__(self, key: Callable[[Parsed], Hashable], events: Iterable[Parsed] = ()) -> None:
        self._key, self.events, self.event_ids = key, defaultdict[Hashable, list[Parsed]](list), set[str]()
        self.add(events)

    def add(self, events: Iterable[Parsed]) -> None:
        for parsed in events:
            self.events[self._key(parsed)].append(parsed)
            self.event_ids.add(parsed.event.event_id)

    def take(self, key: Hashable) -> list[int]:
        return list(map(id, self.events.pop(key, ())))


def _places(tx: Transaction, events: list[Parsed]) -> dict[tuple[str, str], list[Parsed]]:
    """Group the events by the key and id under which a stored copy would be. A merge stays under its own key."""
    known = aliases.of_keys(tx, [one.ordering_key for one in events if isinstance(one.event, Merged)])
    places = defaultdict(list)
    for parsed in events:
        for key in {parsed.named_key, known.resolved(parsed.ordering_key)}:
            places[key, parsed.event.event_id].append(parsed)
    return places


def _as_read_today(parser: Parser, stored: JournalRow) -> Hashable:
    """The stored message's content under the present readers and settings, so that a redelivery still matches."""
    with suppress(Invalid):
        return content_of(parser.parse(stored.message))
    return None
