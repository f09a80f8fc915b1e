"""Which columns a projector writes, each as `table.column`, and how a deploy hands them over to new code.

`migrate` records the columns of its code, while the running release carries on. The first worker with exactly those
columns adopts them, which fences every process that has others. So an old worker that restarts cannot take them back.
"""

from collections.abc import Collection, Iterable, Mapping

from models.projection.projector import Projector
from tasks.db import catalog
from tasks.db.database import Statements

_NAMED = 3

# Older releases recorded no columns. Their rows are assumed to be right in the declared columns that existed.
_MIGRATE = """
    UPDATE projection_engine.projectors SET migrated_columns = %(own)s::text[], columns = ARRAY(
        SELECT unnest(coalesce(columns, %(own)s::text[])) EXCEPT SELECT unnest(%(created)s::text[])
    )
    WHERE name = %(name)s AND version <= %(version)s
      AND (migrated_columns IS DISTINCT FROM %(own)s::text[] OR columns && %(created)s::text[])
"""


def missing(tx: Statements, projectors: Iterable[Projector]) -> dict[Projector, frozenset[str]]:
    """For each projector, the columns that `migrate` has yet to create."""
    declared = {one: [table.name for table in one.tables] for one in projectors}
    stored = catalog.read(tx, (name for names in declared.values() for name in names))
    found = {f"{name}.{column}" for name, table in stored.items() for column in table.columns}
    return {one: one.columns - found for one in declared}


def record_migration(tx: Statements, created: Mapping[Projector, Collection[str]]) -> None:
    """Record the columns in the transaction that creates them, so that no crash can hide that they are new."""
    for one, new in created.items():
        tx.run(_MIGRATE, {"name": one.name, "version": one.version, "own": sorted(one.columns), "created": list(new)})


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
