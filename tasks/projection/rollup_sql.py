"""A rollup's SQL. `migrate` refills a rollup whose trigger's text has changed, even if only in its spaces."""

from collections.abc import Iterator
from zlib import crc32

from models.projection.formulas import Formula
from models.projection.rollup import Extreme, Rollup
from tasks.runtime.service import Service

# Text can be too long for an index, so the index for an extreme holds only this many leading characters.
_INDEXED_OF_GROUPS, _INDEXED_OF_A_VALUE = 280, 200
_MOST_TEXTS_WITH_WHOLE_IDS = 3  # With more text columns in `by`, a long id is shortened.


class Sql:
    def __init__(self, service: Service, rollup: Rollup) -> None:
        self._rollup, writer = rollup, service.registry.writer(rollup.source)
        self.table = f'"{rollup.name}"'
        self.groups = ", ".join(f'"{name}"' for name in rollup.groups)
        self.sums = [f'"{name}"' for name in rollup.sums]
        self.extremes = {f'"{name}"': one for name, one in rollup.extremes.items()}
        self.columns = ", ".join([self.groups, *self.sums, *self.extremes])
        spare = [] if rollup.by else [f"NOT {self.groups}"]
        self.is_empty = " AND ".join([*spare, *(f"{name} = 0" for name in self.sums)])
        # One writer at a time, since a transaction writes groups in several statements and so could deadlock.
        # `take_turn` takes an advisory lock. Deployed triggers call it by that name.
        self.lock = f"projection_engine.take_turn('rollups of {writer.name}')"
        self._texts = [name for name, one in rollup.groups.items() if one.sql_type == "text"]

    def shares(self, relation: str, sign: int, *more: str) -> str:
        """A query for what each row of the relation adds to its group."""
        rollup = self._rollup
        groups = [one.sql for one in rollup.groups.values()]
        sums = [f"{sign} * coalesce({one.sql}, 0)" for one in rollup.sums.values()]
        values = [_ordered(one.value) for one in self.extremes.values()]
        return f"SELECT {', '.join([*groups, *sums, *values, *more])} FROM {relation} WHERE {rollup.counted}"

    def _trimmed(self, name: str, total: str) -> str:
        """Trim a numeric sum's scale, which would otherwise depend on values that have since left it."""
        return f"trim_scale({total})" if self._rollup.sums[name.strip('"')].sql_type == "numeric" else total

    def _add(self, changes: str) -> str:
        """A statement that adds the changes to the groups, and returns the ctids of the groups that are left empty."""
        sums = [f"{name} = {self._trimmed(name, f'stored.{name} + excluded.{name}')}" for name in self.sums]
        return f"""
            WITH written AS (
                INSERT INTO {self.table} AS stored ({self.columns})
                {changes} ORDER BY {self.groups}
                ON CONFLICT ({self.groups})
                DO UPDATE SET {", ".join([*sums, *(f"{name} = excluded.{name}" for name in self.extremes)])}
                RETURNING ctid AS place, {self.is_empty} AS empty
            ) SELECT array_agg(place) FROM written WHERE empty
        """

    def on_write(self, before: str | None, after: str | None) -> str:
        sides = [(relation, sign) for relation, sign in ((before, -1), (after, 1)) if relation]
        return f"""
            DECLARE "Emptied" tid[]; BEGIN
                PERFORM {self.lock};
                {self._add(self._with_extremes(sides) if self.extremes else self._of_sums(sides))} INTO "Emptied";
                IF "Emptied" IS NOT NULL THEN DELETE FROM {self.table} WHERE ctid = ANY("Emptied"); END IF;
            END;
        """

    def _of_sums(self, sides: list[tuple[str, int]]) -> str:
        shares = " UNION ALL ".join(self.shares(*side) for side in sides)
        totals = ", ".join(self._trimmed(name, f"sum({name})") for name in self.sums)
        return f"""SELECT {self.groups}, {totals} FROM ({shares}) shares ({self.columns}) GROUP BY {self.groups}
                HAVING {" OR ".join(f"sum({name}) <> 0" for name in self.sums)}"""

    def _with_extremes(self, sides: list[tuple[str, int]]) -> str:
        """A query for the changes to groups that have a minimum or maximum.

        An extreme is looked up in the source only if a row that held it has gone, and no new row equals or beats it.
        The lookup runs under the rollup's lock, so it sees exactly the writes whose triggers have run.
        """
        shares = " UNION ALL ".join(self.shares(relation, sign, str(sign)) for relation, sign in sides)
        totals = [f"{self._trimmed(name, f'sum({name})')} AS {name}" for name in self.sums]
        values, changed = list[str](), [f"{name} <> 0" for name in self.sums]
        for at, (name, one) in enumerate(self.extremes.items()):
            function, better, best = ("max", ">", "greatest") if one.is_maximum else ("min", "<", "least")
            gained, lost, old = f'"Gained{at}"', f'"Lost{at}"', _ordered(one.value, f'"Old".{name}')
            totals += [f'{function}({name}) FILTER (WHERE "Sign" > 0) AS {gained}']
            totals += [f'{function}({name}) FILTER (WHERE "Sign" < 0) AS {lost}']
            values.append(f"""CASE
                WHEN coalesce("Old".{self.sums[0]}, 0) + "Change".{self.sums[0]} = 0 THEN NULL
                WHEN {lost} IS NULL OR {gained} {better}= {lost} OR {old} {better} {lost} THEN {best}({old}, {gained})
                ELSE {self._lookup(one)} END AS {name}, {old} AS "Was{at}"
            """)
            changed.append(f'{name} IS DISTINCT FROM "Was{at}"')
        same = " AND ".join(f'"{name}" = "Change"."{name}"' for name in self._rollup.groups)
        kept = [f'"Change"."{name}"' for name in (*self._rollup.groups, *self._rollup.sums)]
        return f"""SELECT {self.columns} FROM (
            SELECT {", ".join([*kept, *values])} FROM (
                SELECT {self.groups}, {", ".join(totals)} FROM ({shares}) shares ({self.columns}, "Sign")
                GROUP BY {self.groups}
            ) "Change" LEFT JOIN LATERAL (SELECT * FROM {self.table} WHERE {same} LIMIT 1) "Old" ON true OFFSET 0
        ) "New" WHERE {" OR ".join(changed)}"""

    def mend(self, differences: str) -> str:
        """Add to the groups' sums, and look up their extremes."""
        sums = [self._trimmed(name, name) for name in self.sums]
        values = ", ".join([self.groups, *sums, *map(self._lookup, self.extremes.values())])
        return self._add(f'SELECT {values} FROM {differences} "Change" ({", ".join([self.groups, *self.sums])})')

    def extremes_of(self, groups: str, where: str) -> str:
        """A query for the extremes of each group, in order, over the source rows that meet a condition."""
        values = ", ".join(self._lookup(one, where) for one in self.extremes.values())
        return f'SELECT {values} FROM {groups} WITH ORDINALITY "Change" ({self.groups}, "Place") ORDER BY "Place"'

    def _lookup(self, extreme: Extreme, where: str = "true") -> str:
        """A subquery that finds the extreme of the group "Change" in the source."""
        rollup, value, function = self._rollup, _ordered(extreme.value), "max" if extreme.is_maximum else "min"
        same = [f'{_ordered(one)} = "Change"."{name}"' for name, one in rollup.groups.items() if rollup.by]
        rows = f'FROM "{rollup.source.name}" WHERE {" AND ".join([rollup.where.sql, where, *same])}'
        if self._is_within_one_key:
            owner = f'"{rollup.source.owner}"'
            return f'(SELECT {function}({value}) {rows} AND {owner} = "Change".{owner})'
        for name in self._texts:
            rows += f""" AND {self._indexed(name)} = {self._indexed(name, f'"Change"."{name}"')}"""
        start, order = _indexed_value(extreme.value), "DESC" if extreme.is_maximum else "ASC"
        first = f'(SELECT {start} AS "Start" {rows} AND {start} IS NOT NULL ORDER BY 1 {order} LIMIT 1)'
        if extreme.value.sql_type != "text":
            return first
        whole = f'(SELECT {function}({value}) {rows} AND {start} = "Start")'
        is_whole = f'length("Start") < {_INDEXED_OF_A_VALUE}'
        return f'(SELECT CASE WHEN {is_whole} THEN "Start" ELSE {whole} END FROM {first} "First")'

    @property
    def _is_within_one_key(self) -> bool:
        """Whether each group lies within one ordering key, so that the source's primary key finds its few rows."""
        is_whole = len(self._texts) <= _MOST_TEXTS_WITH_WHOLE_IDS
        return self._rollup.table.is_owned and self._rollup.source.owner_at == 0 and is_whole

    def _indexed(self, group: str, sql: str | None = None) -> str:
        """The expression by which a grouping column is indexed. Text is cut to a prefix."""
        sql = sql or self._rollup.by[group].sql
        return f'left({sql}, {_INDEXED_OF_GROUPS // len(self._texts)}) COLLATE "C"' if group in self._texts else sql

    def indexes(self) -> Iterator[tuple[str, str]]:
        """The name and definition of each index on the source that the lookups need."""
        rollup = self._rollup
        for value in () if self._is_within_one_key else {_indexed_value(one.value) for one in self.extremes.values()}:
            parts = ", ".join(f"({part})" for part in (*map(self._indexed, rollup.by), value))
            definition = f'ON "{rollup.source.name}" ({parts}) WHERE {rollup.where.sql}'
            yield f"{rollup.name}_{crc32(definition.encode()):08x}_idx", definition

    def totals(self, relation: str) -> str:
        """A query for the rollup's groups over the relation's rows."""
        rollup, shares = self._rollup, self.shares(relation, 1)
        if not rollup.by:
            shares += f" UNION ALL SELECT true{', 0' * len(self.sums)}{', NULL' * len(self.extremes)}"
        totals = [
            f"{self._trimmed(name, f'sum({name})')}::{one.sql_type} AS {name}"
            for name, one in zip(self.sums, rollup.sums.values(), strict=True)
        ]
        totals += (f"{'max' if one.is_maximum else 'min'}({name}) AS {name}" for name, one in self.extremes.items())
        return (
            f"SELECT {self.groups}, {', '.join(totals)} FROM ({shares}) shares ({self.columns}) GROUP BY {self.groups}"
        )

    def differences(self) -> str:
        """A query for each wrong group: its key, its stored values and its right values. A missing side is NULL."""
        totals, names = self.totals(f'"{self._rollup.source.name}"'), [*self.sums, *self.extremes]
        stored, right = (", ".join(f"{side}.{name}" for name in names) for side in ("stored", "wanted"))
        return f"""
            SET LOCAL statement_timeout = 0;
            SELECT {self.groups}, {stored}, {right} FROM {self.table} stored FULL JOIN ({totals}) wanted
            USING ({self.groups}) WHERE ({stored}) IS DISTINCT FROM ({right}) ORDER BY {self.groups}
        """


def _ordered(value: Formula, sql: str | None = None) -> str:
    """Text is ordered by code point, whatever the database's locale."""
    return f'({sql or value.sql} COLLATE "C")' if value.sql_type == "text" else sql or value.sql


def _indexed_value(value: Formula) -> str:
    return _ordered(value, f"left({value.sql}, {_INDEXED_OF_A_VALUE})") if value.sql_type == "text" else value.sql
