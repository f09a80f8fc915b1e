"""What an append to an empty journal would make of some messages. It needs no database, and runs no inline rule."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from models.events import history
from models.events.message import Message, Receipt
from models.events.parsed import Parsed
from models.events.parsing import Parser
from models.events.sameness import is_duplicate
from tasks.ingest import notices, quarantine


class DryRun:
    def __init__(self, parser: Parser, on_accepted: Callable[[Parsed], object]) -> None:
        self._parser, self._on_accepted = parser, on_accepted
        self._journal: dict[str, tuple[str, str]] = {}  # Each event's type and text, by its id.
        self._keys: set[str] = set()
        self._cases = notices.Cases()

    def append(self, messages: Iterable[Message]) -> Receipt:
        batch, accepted = self._parser.parse_all(history.without_marks(messages), datetime.now(UTC)), list[Parsed]()
        receipt = Receipt(rejections=batch.invalid, dropped=batch.dropped)
        for parsed in batch.valid:
            if (first := self._journal.get(event_id := parsed.event.event_id)) is None:
                self._journal[event_id] = parsed.event_type, parsed.text
                self._keys.add(parsed.ordering_key)
                self._on_accepted(parsed)
                accepted.append(parsed)
            elif is_duplicate(self._parser.codec, parsed, *first):
                receipt.duplicate += 1
            else:
                receipt.rejections.append(quarantine.conflict(parsed))
        self._cases.mark(accepted, self._keys.intersection)
        receipt.rejections.sort(key=lambda one: one.message.line)
        receipt.accepted, receipt.notices = len(accepted), notices.of_events(accepted)
        return receipt
