"""Reading and redacting the messages that are kept outside the journal: dead letters and rejected messages."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Any, NamedTuple

from models.events.masking import masked
from models.events.message import Message
from tasks.db.database import Statements, Transaction
from tasks.journal import segments
from tasks.journal.selection import PAGE, message_in
from tasks.journal.writing import attributes_text

NEVER = datetime(9000, 1, 1, tzinfo=UTC)


class KeptMessage(NamedTuple):
    id: int
    message: Message
    position: int | None  # If the message is the plain form of a stored event.
    stored_as: str | None  # The type of that event.
    ordering_keys: list[str]
    arrived_at: datetime
    errors: list[str]


@dataclass(frozen=True)
class KeptMessages:
    """A table with the columns `id`, `data`, `attributes` and `redact_at`, which is when beat next checks the row."""

    table: str
    described: str  # SQL for a `KeptMessage`'s fields from `position` to `arrived_at`.
    errors: tuple[str, ...]  # The columns that may quote a value.
    where: str = "true"  # SQL that selects the rows which hold a publisher's message.

    def records(self, tx: Statements, condition: str, *parameters: Any) -> list[dict[str, Any]]:
        """The matching rows, for the export of a person."""
        found = tx.records(f"SELECT * FROM {self.table} WHERE {condition} ORDER BY id", parameters)
        return [{name: value for name, value in one.items() if name != "redact_at"} for one in found]

    def all(self, tx: Statements) -> Iterator[KeptMessage]:
        return self._read(tx, self.where, {}, "")

    def locked(self, tx: Transaction, condition: str, parameters: dict[str, Any]) -> Iterator[KeptMessage]:
        return self._read(tx, condition, parameters, "FOR NO KEY UPDATE")

    def due(self, tx: Transaction) -> list[KeptMessage]:
        """Lock and return one page of the messages that beat is due to check."""
        return list(islice(self.locked(tx, f"({self.where}) AND redact_at <= now()", {}), PAGE))

    def _read(self, tx: Statements, condition: str, parameters: dict[str, Any], lock: str) -> Iterator[KeptMessage]:
        columns, after = f"id, data, attributes, {self.described}, {', '.join(self.errors)}", 0
        sql = f"SELECT {columns} FROM {self.table} WHERE ({condition}) AND id > %(after)s ORDER BY id LIMIT {PAGE}"
        while page := tx.rows(f"{sql} {lock}", parameters | {"after": after}):
            for after, data, attributes, position, stored_as, keys, arrived_at, *errors in page:
                yield KeptMessage(after, message_in(data, attributes), position, stored_as, keys, arrived_at, errors)

    def replace(self, tx: Statements, kept: KeptMessage, message: Message, values: list[Any]) -> None:
        """Store the redacted message, and mask `values` in its errors.

        The row keeps its digest, so a redelivery of the original is not stored again.
        """
        errors = "".join(f", {name} = %s" for name in self.errors)
        # The error about a damaged segment quotes no value, and must stay as it is for the retry to find it.
        if any(segments.DAMAGE in one for one in kept.errors):
            values = []
        tx.run(
            f"UPDATE {self.table} SET data = %s, attributes = %s{errors} WHERE id = %s",
            [message.data, attributes_text(message.attributes), *(masked(one, values) for one in kept.errors), kept.id],
        )

    def plan(self, tx: Statements, kept: KeptMessage, at: datetime | None) -> None:
        tx.run(f"UPDATE {self.table} SET redact_at = %s WHERE id = %s", [at or NEVER, kept.id])

    def look_again(self, tx: Statements) -> None:
        tx.run(f"UPDATE {self.table} SET redact_at = DEFAULT WHERE redact_at > now()")
