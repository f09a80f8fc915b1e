"""Finding stored rows that a new rollup or index cannot hold. Each public function returns a message, or None.

`plan` calls them in advance, and `migrate` calls them to explain a failure. If the table has not been migrated yet,
`rows` is a query that gives its rows with the new columns.
"""

from models.projection.rollup import Rollup
from models.projection.row import Table
from tasks.db.errors import Unwritable
from tasks.db.row_tables import Index
from tasks.projection.rollup_sql import Sql
from tasks.runtime.service import Service

_MOST_INDEX_BYTES = 2696  # The limit for a B-tree entry, after compression and without its header.
_NO_TIMEOUT = "SET LOCAL statement_timeout = 0;"


def of_rollup(service: Service, rollup: Rollup, rows: str | None = None) -> str | None:
    relation = _relation(rollup.source, rows)
    with service.database.transaction(snapshot=True, by_key=False) as tx:
        tx.run(_NO_TIMEOUT)
        try:
            with tx.savepoint():
                tx.run(f'SELECT count("Totals") FROM ({Sql(service, rollup).totals(relation)}) "Totals"')
        except Unwritable as error:
            for name in (name for name, one in rollup.sums.items() if one.sql_type == "bigint"):
                if key := tx.row(_largest_share(rollup, name, relation)):
                    return (
                        f"the rollup {rollup.name} cannot hold its sum {name}, which is beyond 64 bits; the largest "
                        f"share is from {rollup.source.shown_ordering_key(key)!r}, so correct that key's events, "
                        "or leave its rows out with `where`"
                    )
            return f"the rollup {rollup.name} cannot be computed: {error} Change its formulas"
    return None


def _largest_share(rollup: Rollup, name: str, relation: str) -> str:
    """A query for the row that adds most to an overflowing sum. It computes in `numeric`, which cannot overflow."""
    table, share = rollup.source, rollup.sums[name].sql
    wide = ", ".join(f'"{one.name}"::numeric' if one.sql_type == "bigint" else f'"{one.name}"' for one in table.columns)
    groups = ", ".join(one.sql for one in rollup.groups.values())
    return f"""
        SELECT {_key(table)} FROM (
            SELECT {_key(table)}, {share} AS "Share", sum({share}) OVER (PARTITION BY {groups}) AS "Total"
            FROM (SELECT {wide} FROM {relation}) "Wide" WHERE {rollup.counted}
        ) shares WHERE greatest(abs("Share"), abs("Total")) >= {2**63} ORDER BY abs("Share") DESC NULLS LAST LIMIT 1
    """


def of_index(service: Service, index: Index, rows: str | None = None) -> str | None:
    table, names = index.table, [f'"{name}"' for name in index.columns]
    relation, listed = _relation(table, rows), ", ".join(names)
    size = " + ".join(f"coalesce(pg_column_size({name}) + 4, 0)" for name in names)
    large = f"SELECT {_key(table)} FROM {relation} WHERE {size} > {_MOST_INDEX_BYTES} LIMIT 1"
    repeated = f"""
        SELECT {_key(table)} FROM {relation} WHERE ({listed}) IN (
            SELECT {listed} FROM {relation} WHERE ({listed}) IS NOT NULL GROUP BY {listed} HAVING count(*) > 1 LIMIT 1
        ) ORDER BY {_key(table)} LIMIT 2
    """
    with service.database.transaction(snapshot=True, by_key=False) as tx:
        tx.run(_NO_TIMEOUT)
        if key := tx.row(large):
            cause = f"a row of {table.shown_ordering_key(key)!r} is too large for it"
        elif keys := index.unique and tx.rows(repeated):
            cause = (
                f"rows of {' and '.join(sorted({repr(table.shown_ordering_key(key)) for key in keys}))} share a value"
            )
        else:
            return None
    return f"the index {index.name} cannot be built: {cause}; correct the events behind that, or leave the index out"


def _key(table: Table) -> str:
    return ", ".join(f'"{name}"' for name in table.key)


def _relation(table: Table, rows: str | None) -> str:
    return f'({rows.replace("%%", "%")}) "Rows"' if rows else f'"{table.name}"'
