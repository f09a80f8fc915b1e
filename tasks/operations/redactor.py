"""Rewriting stored events without some fields, and refolding their keys, for `events redact` and `keep_days`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from models.errors import Invalid
from models.events.masking import masked
from models.events.message import Message
from models.events.parsed import ParsedBatch
from models.events.redacted_messages import Cleaned, event_without
from models.events.redaction import amended_type, as_folded
from tasks.db import arrays, formats
from tasks.db.database import Transaction
from tasks.ingest import inline, quarantine
from tasks.ingest.admission import Admission
from tasks.journal import append_lock, browsing, originals, packing, tombstones
from tasks.journal.stored_text import JournalRow
from tasks.projection import checkpoints, dead_letters
from tasks.runtime.extension import extensions_of
from tasks.runtime.service import Service

KEPT = (dead_letters.KEPT, quarantine.KEPT)
_AT_ONCE = 200  # Events in one transaction, which holds the append lock.

NamesOf = Callable[[JournalRow], Collection[str]]


class Redaction(NamedTuple):
    event: JournalRow
    names: Collection[str]
    cleaned: Cleaned


class Redactor:
    """Removes from each event the fields that `names_of` returns for it.

    `on_failure` is called with the position of an event that cannot be redacted, and the cause. With `drops_binary`, a
    binary original is dropped even if no field is found in it, since it may hide one.
    """

    def __init__(
        self,
        service: Service,
        names_of: NamesOf,
        on_failure: Callable[[int, str], object],
        *,
        by_operator: bool = False,
        drops_binary: bool = False,
    ) -> None:
        self._service, self._codec = service, service.registry.parser.codec
        self._names_of, self._on_failure = names_of, on_failure
        self._by_operator, self._drops_binary = by_operator, drops_binary

    def needed(self, events: Iterable[JournalRow]) -> Iterator[Redaction]:
        for event in events:
            try:
                if (names := self._names_of(event)) and (cleaned := self._cleaned(event, names)):
                    yield Redaction(event, names, cleaned)
            except Invalid as invalid:
                self._on_failure(event.position, str(invalid))

    def _cleaned(self, event: JournalRow, names: Collection[str]) -> Cleaned | None:
        cleaned = event_without(
            self._codec, event.event_type, event.text, event.message, names, surely=self._drops_binary
        )
        after = cleaned and self._read(event.event_type, cleaned.message.data.decode())
        if isinstance(after, Invalid) and not isinstance(self._read(event.event_type, event.text), Invalid):
            raise Invalid(f"its class cannot read it without {', '.join(sorted(names))}: {after}")
        return cleaned

    def _read(self, event_type: str, text: str) -> Any:
        """The event that a fold would get, or the `Invalid` error that decoding it raises."""
        try:
            inner, text = as_folded(event_type, text)
            return self._codec.decode(inner, text)
        except Invalid as invalid:
            return invalid

    def redact(self, events: Iterable[JournalRow]) -> int:
        """Redact the events, and return how many changed. Sorting by key avoids refolding a key twice."""
        wanted = [one.event.position for one in sorted(self.needed(events), key=lambda one: one.event.ordering_key)]
        return sum(map(self._store, arrays.chunks(wanted, _AT_ONCE)))

    def _store(self, positions: Sequence[int]) -> int:
        """Redact the events as they are under the locks, since a merge, reread or erasure may have changed them."""
        service, now = self._service, self._service.now()
        with service.database.transaction(idle=inline.idle_limit(service)) as tx:
            locked = append_lock.lock(service, tx)
            tx.advisory_lock(packing.LOCK, wait=True)
            if not (found := list(self.needed(browsing.at(tx, positions, self._on_failure)))):
                return 0
            # A lane may be making a dead letter of one of these events. Beat would check that letter later, but an
            # operator's redaction runs only once, so it waits for the lanes.
            if self._by_operator:
                checkpoints.lock_every_projector(service, tx)
            formats.require(tx, "stored events were redacted")
            tx.limit_lock_waits(service.timing.inline_lock_wait)  # A long merge may hold rows and await our lock.
            originals.overwrite(tx, {one.event.position: one.cleaned.message for one in found})
            self._in_dead_letters(tx, found)
            keys = {one.event.ordering_key for one in found if self._changes_rows(one)}
            keys -= tombstones.erased(tx, keys)
            if keys:
                Admission(service, ParsedBatch(now)).refold(tx, locked, keys)
            if self._by_operator:
                tombstones.count_erasure(tx)  # This makes live projectors rebuild their state.
                events = {one.event.position: (one.event.event_id, one.event.ordering_key) for one in found}
                for extension in extensions_of(service):
                    extension.on_redaction(service, tx, events, keys)
        return len(found)

    def _changes_rows(self, one: Redaction) -> bool:
        event_type, text = one.event.event_type, one.event.text
        folded_as = amended_type(event_type, text) or event_type
        is_folded = any(folded_as in (own.event_types or ()) for own in self._service.registry.with_rows())
        return is_folded and self._read(event_type, text) != self._read(event_type, one.cleaned.message.data.decode())

    def _in_dead_letters(self, tx: Transaction, found: list[Redaction]) -> None:
        """Redact these events' dead letters, and mask the removed values in the other dead letters of their keys."""
        values, at = defaultdict[str, list[Any]](list), {one.event.position: one for one in found}
        for one in found:
            values[one.event.ordering_key] += one.cleaned.values
        for letter in dead_letters.of_redacted(tx, values, at):
            message, quoted = letter.message, values.get(letter.ordering_keys[0], [])
            if own := at.get(letter.position or 0):
                message, quoted = own.cleaned.message, [*quoted, *own.cleaned.values]
            elif letter.position is None:
                message = Message(masked(message.data.decode(), quoted).encode())
            dead_letters.KEPT.replace(tx, letter, message, quoted)
