"""What the database records about each projector, including projectors that this process does not load."""

from collections.abc import Collection
from dataclasses import dataclass, field

from psycopg2.extras import Json

from models.events.keys import prefix_of
from models.projection.projector import Projector
from tasks.db import formats
from tasks.db.database import Statements, Transaction
from tasks.journal.entries import HEAD
from tasks.projection import drift, watermarks
from tasks.projection.columns import listed

# Erasures wait while this is the reason for a rebuild, so no other reason may replace it.
EVENTS_MOVED = "a reread took events away from their keys"

_OF_ALL = """
    SELECT name, version, declared_lanes, wanted_lanes, paused, verified_up_to, rebuild_owed,
           columns, migrated_columns, unfilled_columns,
           shut_out, coalesce(extract(epoch FROM now() - shut_out_at)::float, 0), owners,
           ARRAY(SELECT own FROM jsonb_object_keys(owners) own WHERE to_regclass(quote_ident(own)) IS NOT NULL)
    FROM projection_engine.projectors ORDER BY name
"""
_COUNTS = """
    SELECT * FROM
        (SELECT count(*), bool_and(caught_up) FROM projection_engine.checkpoints WHERE projector = %(name)s) lanes,
        (SELECT count(*), count(*) - count(retry_at) FROM projection_engine.parked WHERE projector = %(name)s) parked
"""
_ADD = f"""
    WITH added AS (
        INSERT INTO projection_engine.projectors
            (name, version, declared_lanes, history_through, columns, migrated_columns)
        VALUES (%(name)s, %(version)s, %(lanes)s, {HEAD}, %(columns)s::text[], %(columns)s::text[])
        ON CONFLICT DO NOTHING RETURNING name
    )
    INSERT INTO projection_engine.checkpoints (projector, lane, lanes, position, caught_up)
    SELECT name, lane, %(lanes)s, 0, {HEAD} = 0
    FROM added, generate_series(0, %(lanes)s - 1) lane;
    UPDATE projection_engine.projectors SET owners = owners || %(owners)s::jsonb
    WHERE name = %(name)s AND NOT owners @> %(owners)s::jsonb
"""
_ADOPT = """
    UPDATE projection_engine.projectors
    SET version = %(version)s,
        columns = %(own)s::text[], migrated_columns = %(own)s::text[], unfilled_columns = %(unfilled)s::text[],
        shut_out = NULL, shut_out_at = NULL
    WHERE name = %(name)s
"""
_RECORD_CHECKED = """
    UPDATE projection_engine.projectors SET checked_types = %(types)s::text[]
    WHERE name = %(name)s AND version <= %(version)s AND checked_types IS DISTINCT FROM %(types)s::text[]
"""
_OWE = f"""
    UPDATE projection_engine.projectors SET rebuild_owed = %(reason)s
    WHERE name = %(name)s AND rebuild_owed IS DISTINCT FROM '{EVENTS_MOVED}';
    DELETE FROM projection_engine.time_marks WHERE projector = %(name)s
"""
_SETTLE = """
    UPDATE projection_engine.projectors SET rebuild_owed = NULL, unfilled_columns = NULL
    WHERE name = %(name)s;
    DELETE FROM projection_engine.time_marks WHERE projector = %(name)s AND latest = %(unordered)s
"""
_FORGET = """
    DELETE FROM projection_engine.checkpoints WHERE projector = %(name)s;
    DELETE FROM projection_engine.parked WHERE projector = %(name)s;
    DELETE FROM projection_engine.dead_letters WHERE projector = %(name)s AND state IN ('retrying', 'dead');
    DELETE FROM projection_engine.time_marks WHERE projector = %(name)s;
    DELETE FROM projection_engine.projectors WHERE name = %(name)s
"""
_DISOWN = (
    "UPDATE projection_engine.projectors SET owners = owners - %(tables)s::text[] WHERE owners ?| %(tables)s::text[]"
)


@dataclass(frozen=True)
class State:
    """The defaults stand for a projector that the database does not know."""

    name: str
    version: int = 0
    declared_lanes: int = 0
    wanted_lanes: int | None = None
    paused: str | None = None
    verified_up_to: str = ""
    rebuild_owed: str | None = None
    columns: list[str] | None = None  # The columns that every writer must have. Older releases recorded none.
    migrated_columns: list[str] | None = None  # The columns of the code that last ran `migrate`.
    unfilled_columns: list[str] | None = None  # The columns whose values wait for a whole rebuild.
    shut_out: str | None = None  # Why a worker was last refused, `shut_out_seconds` ago.
    shut_out_seconds: float = 0
    owners: dict[str, str] = field(default_factory=dict)  # The owner column of each table that it has ever had.
    existing_tables: list[str] = field(default_factory=list)

    def kept_columns(self, projector: Projector) -> frozenset[str]:
        return projector.columns if self.columns is None else frozenset(self.columns)

    def columns_are_due(self, projector: Projector) -> bool:
        """Whether a worker with this projector should adopt its columns."""
        migrated = set(self.migrated_columns or ())
        return projector.version == self.version and migrated == projector.columns != self.kept_columns(projector)

    def why_unfilled(self, projector: Projector) -> str | None:
        kept = self.kept_columns(projector)
        for names, advice in (
            (set(self.migrated_columns or ()) - kept, "; start a worker of the new code, which starts the rebuild"),
            (self.unfilled_columns, ", until its rebuild ends"),
            (projector.columns - kept, "; deploy the newer code, or run `projections migrate` with this one"),
        ):
            if names:
                return f"has wrong values in {listed(names)}{advice}"
        return None

    def tables_of(self, key: str) -> dict[str, str]:
        """The owner column of each existing table that has this kind of key."""
        return {
            name: self.owners[name] for name in self.existing_tables if key.startswith(prefix_of(self.owners[name]))
        }


def of_all(tx: Statements) -> dict[str, State]:
    return {row[0]: State(*row) for row in tx.rows(_OF_ALL)}


def of(tx: Statements, name: str) -> State:
    return of_all(tx).get(name, State(name))


def counts(tx: Statements, projector: Projector) -> tuple[int, bool, int, int]:
    """The number of lanes, whether all have once caught up, and the numbers of parked keys and of dead ones."""
    lanes, caught_up, parked, dead = tx.row(_COUNTS, {"name": projector.name})
    return lanes, bool(caught_up), parked, dead


def add(tx: Statements, projector: Projector) -> None:
    """Register a projector, with its checkpoints at the start of the journal. A known one only gains new tables."""
    owners = Json({table.name: table.owner for table in projector.tables})
    declared = {"name": projector.name, "version": projector.version, "lanes": projector.lanes, "owners": owners}
    tx.run(_ADD, declared | {"columns": sorted(projector.columns)})


def record_checked_types(tx: Statements, projector: Projector) -> None:
    """Record the event types that no process may append without this projector, unless a later version is deployed."""
    types = sorted(projector.event_types or ()) if projector.strict else None
    tx.run(_RECORD_CHECKED, {"name": projector.name, "version": projector.version, "types": types})


def clear_checked_types(tx: Statements, state: State) -> None:
    tx.run(_RECORD_CHECKED, {"name": state.name, "version": state.version, "types": None})


def disown(tx: Statements, tables: Collection[str]) -> None:
    """Forget who owned these dropped tables, so that another projector may take their names."""
    tx.run(_DISOWN, {"tables": list(tables)})


def forget(tx: Statements, name: str) -> None:
    """Forget a projector whose tables were dropped. If it returns it starts anew, but keeps its discards."""
    tx.run(_FORGET, {"name": name})
    drift.clear(tx, name)


def lock(tx: Transaction, name: str) -> State:
    tx.run("SELECT FROM projection_engine.projectors WHERE name = %s FOR UPDATE", [name])
    return of(tx, name)


def adopt(tx: Transaction, projector: Projector) -> frozenset[str]:
    """Take this process's version and columns. Returns the columns that are new. The caller holds every lane."""
    before, own = lock(tx, projector.name), projector.columns
    unfilled = (new := own - before.kept_columns(projector)) | own.intersection(before.unfilled_columns or ())
    adopted = {"name": projector.name, "version": projector.version, "own": sorted(own), "unfilled": sorted(unfilled)}
    tx.run(_ADOPT, adopted)
    record_checked_types(tx, projector)
    if new and projector.version == before.version:  # Older releases compare only versions, and would keep writing.
        formats.require(tx, f"{projector.name} got new columns")
    return new


def declare_lanes(tx: Transaction, projector: Projector) -> None:
    tx.run(
        "UPDATE projection_engine.projectors SET declared_lanes = %s WHERE name = %s", [projector.lanes, projector.name]
    )


def set_paused(tx: Transaction, name: str, paused: str | None) -> None:
    tx.run("UPDATE projection_engine.projectors SET paused = %s WHERE name = %s", [paused, name])


def shut_out(tx: Transaction, name: str, reason: str) -> None:
    tx.run("UPDATE projection_engine.projectors SET shut_out = %s, shut_out_at = now() WHERE name = %s", [reason, name])


def clear_shut_out(tx: Transaction) -> None:
    """Clear it for every projector. A worker that is still refused records that again at its next sweep."""
    tx.run("UPDATE projection_engine.projectors SET shut_out = NULL, shut_out_at = NULL")


def owe_rebuild(tx: Transaction, projector: Projector, reason: str) -> None:
    """Make lanes refold each key before adding to its rows, until a whole rebuild ends. The caller holds all lanes."""
    tx.run(_OWE, {"name": projector.name, "reason": reason})


def settle_rebuild(tx: Transaction, projector: Projector) -> None:
    """Record that a whole rebuild has ended."""
    tx.run(_SETTLE, {"name": projector.name, "unordered": watermarks.UNORDERED})
    drift.clear(tx, projector.name)


def move_sample(tx: Statements, projector: Projector, key: str) -> None:
    tx.run("UPDATE projection_engine.projectors SET verified_up_to = %s WHERE name = %s", [key, projector.name])


def restart_samples_at(tx: Statements, keys: Collection[str]) -> None:
    """Restart any sampled verify that has stopped at one of these keys, so that its record does not keep the id."""
    tx.run("UPDATE projection_engine.projectors SET verified_up_to = '' WHERE verified_up_to = ANY(%s)", [list(keys)])
