"""The table `failed_rows`: source rows whose recomputation failed. Each is open until its letter is discarded."""

from collections.abc import Collection, Iterable, Sequence
from itertools import starmap
from typing import NamedTuple

import msgspec

from models.projection.derived import Derived
from models.projection.row import Key, Row
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.db.row_tables import listed
from tasks.derived import keys
from tasks.derived.owed import Pending
from tasks.projection import dead_letters, sink_letters
from tasks.projection.parking import Failure

_SELECT = "SELECT dead_letter_id, key, cause, error, discarded, changes FROM projection_engine.failed_rows"
_OF_KEYS = f"{_SELECT} WHERE derived = %s AND ordering_key = ANY(%s::text[])"
_ANY = "SELECT EXISTS (SELECT FROM projection_engine.failed_rows WHERE derived = %s)"
_HOLDING = """
    SELECT DISTINCT ordering_key FROM projection_engine.failed_rows
    WHERE derived = ANY(%s::text[]) AND NOT discarded
"""
_SAVE = """
    INSERT INTO projection_engine.failed_rows VALUES (%s, %s, %s, %s, %s, %s, false, %s)
    ON CONFLICT (dead_letter_id) DO UPDATE
    SET cause = excluded.cause, error = excluded.error, changes = excluded.changes
"""
_DELETE = "DELETE FROM projection_engine.failed_rows WHERE {} RETURNING dead_letter_id"
_DISCARD = "UPDATE projection_engine.failed_rows SET discarded = true WHERE dead_letter_id = %s"
_COUNTS = """
    SELECT count(*) FILTER (WHERE NOT discarded), count(*) FILTER (WHERE discarded),
           min(left(error, 300)) FILTER (WHERE NOT discarded)
    FROM projection_engine.failed_rows WHERE derived = %s
"""


class Failed(NamedTuple):
    letter_id: int
    key: str
    cause: int
    error: str
    discarded: bool
    changes: str

    @property
    def entries(self) -> list[Pending]:
        """The recorded changes of the source row that its derived rows have missed."""
        return msgspec.json.decode(self.changes, type=list[Pending])


def exists(name: str, ordering_key: str | None) -> str:
    """SQL for whether the table has an open failure. `ordering_key`, a SQL expression, limits it to one key."""
    of_key = f"AND failed_rows.ordering_key = {ordering_key}" if ordering_key else ""
    return f"EXISTS (SELECT FROM projection_engine.failed_rows WHERE derived = '{name}' AND NOT discarded {of_key})"


def ordering_keys(tx: Statements, names: Collection[str]) -> set[str]:
    """The ordering keys that have an open failure in these derived tables."""
    return set(tx.values(_HOLDING, [list(names)])) if names else set()


def among(tx: Statements, derived: Derived, source_keys: Collection[Key]) -> dict[Key, Failed]:
    if not tx.value(_ANY, [derived.name]):
        return {}
    wanted = arrays.array(set(map(derived.source.ordering_key, source_keys)))
    found = list(starmap(Failed, tx.rows(_OF_KEYS, [derived.name, wanted])))
    by_key = zip(keys.decode(derived.source, [one.key for one in found]), found, strict=True)
    return {key: one for key, one in by_key if key in source_keys}


def without_a_source(tx: Statements, derived: Derived) -> list[Key]:
    source = derived.source
    same = f"({listed(source.key)}) = ({keys.parts_in_sql(source, 'failed_rows.key', source.key)})"
    gone = f"""
        SELECT key FROM projection_engine.failed_rows
        WHERE derived = %s AND NOT EXISTS (SELECT FROM "{source.name}" "Source" WHERE {same})
    """
    return keys.decode(source, tx.values(gone, [derived.name]))


def of_letter(tx: Statements, letter_id: int) -> Failed | None:
    return Failed(*found) if (found := tx.row(f"{_SELECT} WHERE dead_letter_id = %s", [letter_id])) else None


def record(
    tx: Statements,
    derived: Derived,
    key: Key,
    row: Row | None,
    error: BaseException,
    cause: int,
    entries: Sequence[Pending],
    earlier: Failed | None,
) -> None:
    """Stores the failure and its dead letter, which has the source row as its text and the row's key as `event_id`."""
    failure = Failure.of(ordering_key := derived.source.ordering_key(key), 0, error)
    letter = {"projector": derived.name, "ordering_key": ordering_key, "event_id": keys.encode(key), "attempts": 1}
    letter |= {"event_type": dead_letters.DERIVED, "text": msgspec.json.encode(row).decode()}
    letter |= {"error": failure.error, "traceback": failure.traceback}
    letter_id = dead_letters.record(tx, (earlier and earlier.letter_id) or None, letter)
    if letter_id:
        changes = msgspec.json.encode(entries).decode()
        tx.run(_SAVE, [letter_id, derived.name, ordering_key, keys.encode(key), cause, failure.error, changes])


def resolve(tx: Statements, ended: Iterable[Failed]) -> None:
    if ids := [one.letter_id for one in ended]:
        sink_letters.close(tx, tx.values(_DELETE.format("dead_letter_id = ANY(%s)"), [ids]), "resolved")


def discard(tx: Statements, letter_id: int) -> None:
    tx.run(_DISCARD, [letter_id])


def drop(tx: Statements, name: str) -> None:
    sink_letters.close(tx, tx.values(_DELETE.format("derived = %s"), [name]), "discarded")


def erase(tx: Statements, ordering_keys: Collection[str]) -> None:
    tx.run(_DELETE.format("ordering_key = ANY(%s::text[])"), [arrays.array(ordering_keys)])


def counts(tx: Statements, name: str) -> tuple[int, int, str | None]:
    """The numbers of open and of discarded failures, and the error of an open one."""
    dead, discarded, error = tx.row(_COUNTS, [name])
    return dead, discarded, error
