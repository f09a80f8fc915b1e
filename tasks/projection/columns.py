"""The columns that a projector's writers keep, each as `table.column`. They change hands as a version does.

`migrate` records the columns of its code, and the running release goes on. The first worker that has exactly those
adopts them, which fences every process that has others. So an old worker that restarts cannot take them back.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from models.projection.projector import Projector
from tasks.db import catalog, formats
from tasks.db.database import Statements, Transaction

_NAMED = 3

# A release recorded nothing. Its rows are taken to be right in the declared columns that existed.
_MIGRATE = """
    UPDATE projection_engine.projectors SET migrated_columns = %(own)s::text[], columns = ARRAY(
        SELECT unnest(coalesce(columns, %(own)s::text[])) EXCEPT SELECT unnest(%(created)s::text[])
    )
    WHERE name = %(name)s AND version <= %(version)s
      AND (migrated_columns IS DISTINCT FROM %(own)s::text[] OR columns && %(created)s::text[])
"""
_RECORDED = """
    SELECT version, columns, migrated_columns, unfilled_columns FROM projection_engine.projectors WHERE name = %s
"""
_ADOPT = """
    UPDATE projection_engine.projectors
    SET columns = %(own)s::text[], migrated_columns = %(own)s::text[], unfilled_columns = %(unfilled)s::text[],
        shut_out = NULL, shut_out_at = NULL
    WHERE name = %(name)s
"""
_FILLED = "UPDATE projection_engine.projectors SET unfilled_columns = NULL WHERE name = %s"


@dataclass(frozen=True)
class Recorded:
    version: int
    kept: frozenset[str]  # Every writer has exactly these.
    migrated: frozenset[str]  # Those of the code that `migrate` last ran with.
    unfilled: frozenset[str]  # Those of `kept` that wait for a whole rebuild.

    def are_due(self, projector: Projector) -> bool:
        """Whether a worker with this projector should adopt its columns."""
        return projector.version == self.version and self.migrated == projector.columns != self.kept

    def why_unfilled(self, projector: Projector) -> str | None:
        for names, advice in (
            (self.migrated - self.kept, "; start a worker of the new code, which starts the rebuild"),
            (self.unfilled, ", until its rebuild ends"),
            (projector.columns - self.kept, "; deploy the newer code, or run `projections migrate` with this one"),
        ):
            if names:
                return f"has wrong values in {listed(names)}{advice}"
        return None


def recorded(tx: Statements, projector: Projector, *, lock: bool = False) -> Recorded:
    row = tx.row(_RECORDED + " FOR UPDATE" * lock, [projector.name])
    version, kept, migrated, unfilled = row or (projector.version, None, None, None)
    if kept is None:
        kept = migrated = projector.columns
    return Recorded(version, frozenset(kept), frozenset(migrated or ()), frozenset(unfilled or ()))


def missing(tx: Statements, projectors: Iterable[Projector]) -> dict[Projector, frozenset[str]]:
    """The columns of each that `migrate` has yet to create."""
    declared = {one: [table.name for table in one.tables] for one in projectors}
    stored = catalog.read(tx, (name for names in declared.values() for name in names))
    found = {f"{name}.{column}" for name, table in stored.items() for column in table.columns}
    return {one: one.columns - found for one in declared}


def record_migration(tx: Statements, created: Mapping[Projector, Collection[str]]) -> None:
    """In the transaction that creates them, so that no crash can hide that they are new."""
    for one, new in created.items():
        tx.run(_MIGRATE, {"name": one.name, "version": one.version, "own": sorted(one.columns), "created": list(new)})


def adopt(tx: Transaction, projector: Projector) -> frozenset[str]:
    """Returns the columns that are new. The caller holds every lane."""
    before = recorded(tx, projector, lock=True)
    unfilled = (new := projector.columns - before.kept) | (before.unfilled & projector.columns)
    tx.run(_ADOPT, {"name": projector.name, "own": sorted(projector.columns), "unfilled": sorted(unfilled)})
    if new and projector.version == before.version:  # A release compares only versions.
        formats.require(tx, f"{projector.name} got new columns")
    return new


def mark_filled(tx: Transaction, projector: Projector) -> None:
    tx.run(_FILLED, [projector.name])


def why_fenced(projector: Projector, kept: Collection[str] | None) -> str | None:
    if kept is None or projector.columns == set(kept):
        return None
    lacking, extra = set(kept) - projector.columns, projector.columns - set(kept)
    difference = f"lacks {listed(lacking)}" if lacking else f"also has {listed(extra)}"
    return (
        f"{projector.name} has other columns in the database than in this process, which {difference}; "
        "run `projections migrate` with the code that should run, and start a worker of that code"
    )


def listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
