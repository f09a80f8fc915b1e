"""The table `derived_tables`: how each derived table was deployed. Its writers lock its row there."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from itertools import starmap
from typing import Any

from models.events.keys import prefix_of
from models.projection.derived import Derived
from models.projection.reactions import Notify
from tasks.db.database import Statements
from tasks.db.errors import Problem
from tasks.db.prepared import Frequent
from tasks.projection import drift
from tasks.runtime.service import Service


@dataclass(frozen=True)
class Record:
    name: str
    version: int
    inputs: list[str]
    columns: list[str]
    owner: str | None
    calendar: str | None
    watched: bool
    filled: bool
    paused: bool
    epoch: int

    def owns(self, ordering_key: str) -> bool:
        return self.owner is not None and ordering_key.startswith(prefix_of(self.owner))


# The record of a dropped table is ignored.
_SELECT = f"""
    SELECT {", ".join(field.name for field in fields(Record))} FROM projection_engine.derived_tables
    WHERE to_regclass(quote_ident(name)) IS NOT NULL
"""
_ONE = Frequent(f"{_SELECT} AND name = %s")
_LOCK = Frequent(f"{_SELECT} AND name = %s FOR UPDATE")
_DROPPED = "SELECT name, inputs FROM projection_engine.derived_tables WHERE to_regclass(quote_ident(name)) IS NULL"
_DEPLOY = """
    INSERT INTO projection_engine.derived_tables AS stored (name, version, inputs, columns, owner, calendar, watched)
    VALUES (%(name)s, %(version)s, %(inputs)s, %(columns)s, %(owner)s, %(calendar)s, %(watched)s)
    ON CONFLICT (name) DO UPDATE SET (version, inputs, columns, owner, calendar, watched, filled, epoch) = (
        %(version)s, %(inputs)s, %(columns)s, %(owner)s, %(calendar)s, %(watched)s, false, stored.epoch + 1
    )
"""
IS_WATCHED = "(SELECT watched FROM projection_engine.derived_tables WHERE name = '{}')"
WATCHED_INPUTS = """
    SELECT name, input.* FROM projection_engine.derived_tables, unnest(inputs) WITH ORDINALITY input
    WHERE watched AND to_regclass(quote_ident(name)) IS NOT NULL
"""
IS_UNFILLED = "(SELECT filled FROM projection_engine.derived_tables WHERE name = '{}') IS NOT TRUE"
IS_PAUSED = "(SELECT paused FROM projection_engine.derived_tables WHERE name = %s)"


def of(tx: Statements, name: str, *, lock: bool = False) -> Record | None:
    return Record(*found) if (found := tx.row(_LOCK if lock else _ONE, [name])) else None


def of_all(tx: Statements) -> dict[str, Record]:
    return {one.name: one for one in starmap(Record, tx.rows(f"{_SELECT} ORDER BY name"))}


def owners_of(tx: Statements, ordering_key: str) -> dict[str, str]:
    """The owner column of each deployed table that has this kind of key, even if this process does not declare it."""
    return {name: str(one.owner) for name, one in of_all(tx).items() if one.owns(ordering_key)}


def is_watched(service: Service, derived: Derived) -> bool:
    """Whether a notify depends on the table, directly or along a chain."""
    built_on = service.registry.downstream(derived.table)
    return any(isinstance(one, Notify) and one.source in built_on for one in service.registry.reactions.values())


def declared(service: Service, derived: Derived) -> dict[str, Any]:
    """The parts of the declaration that determine the table's rows, apart from the function's code."""
    table = derived.table
    return {
        "version": derived.version,
        "inputs": [one.name for one in derived.inputs],
        "columns": sorted(column.name for column in table.columns),
        "owner": table.owner if table.is_owned else None,
        "calendar": str(service.settings.calendar) if derived.takes_calendar else None,
    }


def changes(service: Service, derived: Derived, record: Record) -> Mapping[str, str]:
    """How this process's declaration differs from the deployed one, in words, by the name of each part."""
    words = {
        "version": f"its version goes from {record.version} to {derived.version}",
        "calendar": "its calendar changes",
        "owner": "its owner changes",
    }
    differing = (part for part, value in declared(service, derived).items() if getattr(record, part) != value)
    return {part: words.get(part, f"its {part} change") for part in differing}


def why_fenced(service: Service, derived: Derived, record: Record | None) -> str | None:
    """Why this process may not write the table, or None. Only the code that `migrate` deployed may."""
    if record is None:
        return f"the derived table {derived.name} is not deployed; run `projections migrate`"
    if differing := changes(service, derived, record):
        return (
            f"the derived table {derived.name} was deployed with other code ({', '.join(differing)}); "
            "deploy the newer code, or run `projections migrate` with it"
        )
    return None


def require(service: Service, tx: Statements, derived: Derived, *, lock: bool = False) -> Record:
    record = of(tx, derived.name, lock=lock)
    if (cause := why_fenced(service, derived, record)) or record is None:
        raise Problem(cause)
    return record


def deploy(service: Service, tx: Statements, derived: Derived) -> None:
    tx.run(_DEPLOY, declared(service, derived) | {"name": derived.name, "watched": is_watched(service, derived)})


def update(tx: Statements, name: str, **values: object) -> None:
    assignments = ", ".join(f"{column} = %({column})s" for column in values)
    tx.run(f"UPDATE projection_engine.derived_tables SET {assignments} WHERE name = %(name)s", values | {"name": name})


def interrupt(tx: Statements, name: str) -> None:
    """Locks the table's record, and makes any round in progress discard its results."""
    tx.run("UPDATE projection_engine.derived_tables SET epoch = epoch + 1 WHERE name = %s", [name])


def dropped(tx: Statements) -> list[tuple[str, list[str]]]:
    """The name and inputs of each recorded table that has been dropped."""
    return tx.rows(_DROPPED)


def forget(tx: Statements, name: str) -> None:
    tx.run("DELETE FROM projection_engine.derived_tables WHERE name = %s", [name])
    drift.clear(tx, name)
