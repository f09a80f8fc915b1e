"""The intermediate states of one write's keys, as a series of edits from which rollups' states are computed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Literal, NamedTuple

import msgspec

from models.projection.changes import State
from models.projection.row import Table
from tasks.projection.rollup_states import Edit

# Which of a key's events a refold takes: those already applied, or one side of a merge.
Part = Literal["past", "own", "gained"]


class Moment(NamedTuple):
    """One intermediate state: the rows that changed, and the cause of the change."""

    cause: int
    edits: Mapping[Table, Edit]

    @classmethod
    def of(cls, cause: int, edits: Mapping[Table, Edit]) -> "Moment":
        """Copy the rows, leaving out any that could not be stored and so would change no rollup."""
        return cls(cause, {table: _storable_copies(table, edit) for table, edit in edits.items()})


class Refolded(NamedTuple):
    """The rows that result from one key's events up to a position, or from a `part` of those events."""

    ordering_key: str
    through: int
    cause: int
    part: Part | None
    rows: State


def of_refolds(stored: State, refolded: Sequence[Refolded], into: Mapping[str, str]) -> Iterator[Moment]:
    """Turn refolded states into a series of edits.

    `into` maps merged users to their new keys. Such a user's stored rows are replaced by the new key's gained part, so
    that each event counts once.
    """
    last = by_owner(stored, {one.ordering_key for one in refolded}, into)
    former, parts = {key: old for old, key in into.items()}, defaultdict[str, dict[str, State]](dict)
    for key, _, cause, part, rows in sorted(refolded, key=lambda one: 0 if one.part == "past" else one.through):
        if part != "gained":
            parts[key] = (parts[key] if part else {}) | {"own": rows}
        elif key in former:
            parts[key]["gained"] = _given_to(former[key], rows)
        now = {table: dict(chain(*(one[table].items() for one in parts[key].values()))) for table in stored}
        yield Moment.of(cause, {table: dict.fromkeys(last[key][table]) | now[table] for table in stored})
        last[key] = now


def by_owner(state: State, ordering_keys: Iterable[str], into: Mapping[str, str]) -> dict[str, State]:
    """Split the rows by ordering key. A merged key's rows go to the key that it was merged `into`."""
    found: dict[str, State] = {key: {table: {} for table in state} for key in ordering_keys}
    for table, rows in state.items():
        for key, row in rows.items():
            owner = table.ordering_key(key)
            if own := found.get(into.get(owner, owner)):
                own[table][key] = row
    return found


def _given_to(ordering_key: str, state: State) -> State:
    owner = ordering_key.partition(":")[2]
    return {
        table: {(owner, *key[1:]): msgspec.structs.replace(row, **{table.owner: owner}) for key, row in own.items()}
        for table, own in state.items()
    }


def _storable_copies(table: Table, edit: Edit) -> Edit:
    return {
        key: row and table.copy(row)
        for key, row in edit.items()
        if row is None or all(column.holds(getattr(row, column.name)) for column in table.columns)
    }
