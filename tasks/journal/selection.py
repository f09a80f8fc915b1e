"""Selecting dead letters or rejected messages, and showing their bytes."""

import json
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired

from typing_extensions import TypedDict

from models.events.message import Message
from tasks.db.arguments import checked_id, checked_serial, key_of
from tasks.db.database import Statements
from tasks.db.errors import Problem
from tasks.journal import aliases

# Whether a row's data or attributes contain any of the parameter `texts`, which comes from `sought`.
MENTIONS = """EXISTS (
    SELECT FROM unnest(%(texts)s::text[]) sought
    WHERE position(convert_to(sought, 'UTF8') IN data) > 0 OR strpos(attributes, sought) > 0
)"""
_MOST_SOUGHT = 20
PAGE = 50  # Messages, each of which may be as large as Pub/Sub allows.


@dataclass(frozen=True)
class Selection:
    """Every part that is given must match. `error` is text to find in the error or reason, in any letter case."""

    ids: Sequence[int] = ()
    projector: str | None = None
    user_id: str | None = None
    error: str | None = None
    kind: str | None = None
    ordering_key: str | None = None  # In place of a user.
    to_id: int | None = None  # The highest id, to leave out entries that came after the operator looked.

    def parameters(self) -> dict[str, Any]:
        return {
            "ids": [checked_serial("an id", one) for one in self.ids] or None,
            "projector": None if self.projector is None else checked_id("the projector's name", self.projector),
            "user_id": None if self.user_id is None else checked_id("the user's id", self.user_id),
            "kind": self.kind,
            "ordering_key": self.ordering_key,
            "to_id": self.to_id,
            "error": None if self.error is None else checked_id("the text to find", self.error),
        }

    def person(self, tx: Statements) -> list[str] | None:
        """The ordering keys of the user and of those who were merged with them."""
        key = key_of(self.user_id, self.ordering_key)
        return None if key is None else aliases.of_person(tx, key)

    def check_deliberate(self, everything: bool) -> None:
        """Refuse an empty selection, unless the operator explicitly asked for everything."""
        if not everything and not any(self.parameters().values()):
            raise Problem("say which: give ids, a filter, or --all")


@dataclass(frozen=True)
class Paging:
    offset: int = 0
    newest_first: bool = False

    def sql(self, limit: int | None) -> str:
        most = "ALL" if limit is None else int(limit)
        return f"ORDER BY id {'DESC' if self.newest_first else 'ASC'} OFFSET {self.offset:d} LIMIT {most}"


FIRST = Paging()


class Bytes(TypedDict):
    data: str
    attributes: dict[str, str]
    data_base64: NotRequired[str]  # Only if the bytes are not UTF-8.


def with_message(record: dict[str, Any]) -> dict[str, Any]:
    """The record with `data` as readable text. If the data is not UTF-8, `data_base64` holds the exact bytes."""
    data = bytes(record["data"])
    text = data.decode(errors="backslashreplace")
    exact = {} if text.encode() == data else {"data_base64": b64encode(data).decode()}
    return record | {"data": text, "attributes": json.loads(record["attributes"] or "{}")} | exact


def sought(texts: Iterable[str]) -> list[str]:
    """The texts for `MENTIONS` to search for. With many texts it is quicker to read every row, so this gives `[""]`."""
    return sorted(distinct) if len(distinct := set(texts)) <= _MOST_SOUGHT else [""]


def message_in(data: memoryview, attributes: str | None, index: int = 0) -> Message:
    """The message in the columns of a dead letter or a rejected message."""
    return Message(bytes(data), json.loads(attributes or "{}"), index=index)


def messages(tx: Statements, query: str, parameters: dict[str, Any]) -> Iterator[list[Message]]:
    """Pages of messages, with their ids as `index`. `query` selects id, data and attributes, and ends in a WHERE."""
    sql, after = f"{query} AND id > %(after)s ORDER BY id LIMIT {PAGE}", 0
    while page := tx.rows(sql, parameters | {"after": after}):
        yield [message_in(data, sent, number) for number, data, sent in page]
        after = page[-1][0]
