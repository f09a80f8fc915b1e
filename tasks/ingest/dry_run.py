"""Showing what an append to an empty journal would do with some messages, with no database and no inline folds."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from models.events import history
from models.events.message import Message, Receipt
from models.events.parsed import Parsed
from models.events.parsing import Parser
from models.events.sameness import Arrivals
from tasks.ingest import notices, quarantine


class DryRun:
    def __init__(self, parser: Parser, on_accepted: Callable[[Parsed], object]) -> None:
        self._parser, self._on_accepted = parser, on_accepted
        self._arrivals = Arrivals()
        self._keys: set[str] = set()

    def append(self, messages: Iterable[Message]) -> Receipt:
        batch = self._parser.parse_all(history.without_marks(messages), datetime.now(UTC))
        accepted = (found := self._arrivals.sort_out(batch.valid)).new
        rejections = batch.invalid + [quarantine.conflict(parsed) for parsed, _ in found.conflicts]
        receipt = Receipt(duplicate=len(found.duplicates), rejections=rejections, dropped=batch.dropped)
        for parsed in accepted:
            self._keys.add(parsed.ordering_key)
            self._on_accepted(parsed)
        notices.mark_both_cases(accepted, self._keys.intersection)
        receipt.rejections.sort(key=lambda one: one.message.line)
        receipt.accepted, receipt.notices = len(accepted), notices.of_events(accepted)
        return receipt
