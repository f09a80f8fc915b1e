"""The declared tables, views and rollups. The API reads nothing else, because an app may share the database."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from models.projection.group import Group
from models.projection.rollup import Rollup
from models.projection.row import Table
from tasks.db import arrays
from tasks.db.errors import NotFound, Problem
from tasks.runtime.registry import Maker
from tasks.runtime.service import Service

Kind = Literal["table", "view", "rollup"]

_COMPARABLE = (
    "text",
    "bigint",
    "integer",
    "smallint",
    "numeric",
    "double",
    "real",
    "bool",
    "date",
    "time",
    "interval",
    "uuid",
    "char",
)
_COLUMNS = """
    SELECT attname, replace(format_type(atttypid, NULL), 'timestamp with time zone', 'timestamptz'), true
    FROM pg_attribute WHERE attrelid = to_regclass(quote_ident(%s)) AND attnum > 0 ORDER BY attnum
"""
# The parse tree of the view, function or operator in `used`, and the key of its rows in `pg_depend`.
_DEFINITION = """LATERAL (
    SELECT tableoid, oid, ev_action::text FROM pg_rewrite WHERE catalog = 'pg_class'::regclass AND ev_class = object
    UNION ALL SELECT tableoid, oid, prosqlbody::text FROM pg_proc WHERE catalog = tableoid AND oid = object
    UNION ALL SELECT catalog, object, NULL WHERE catalog = 'pg_operator'::regclass
) definition (class, id, tree)"""
# The columns that a view uses, also through other views, operators, aggregates and functions with an SQL-standard body.
# A use of a whole row (`varattno 0`) counts as all of them. A row with no table names an opaque function, which may
# read anything: one whose body is a string, one in C that is not immutable, or a built-in one that runs a query or
# reads a file. `pg_depend` omits built-in functions, so they are found in the parse trees.
_USED = f"""
    WITH RECURSIVE used (catalog, object, number) AS (
        SELECT 'pg_class'::regclass::oid, to_regclass(quote_ident(%s))::oid, 0
        UNION SELECT refclassid, refobjid, CASE WHEN strpos(tree, ':varattno 0 ') > 0 THEN 0 ELSE refobjsubid END
        FROM used, {_DEFINITION} JOIN pg_depend ON classid = class AND objid = id
        WHERE refclassid <> 'pg_class'::regclass OR refobjsubid > 0 OR strpos(tree, ':varattno 0 ') > 0
    )
    SELECT relname, attname FROM used JOIN pg_class ON catalog = pg_class.tableoid AND oid = object
    JOIN pg_attribute ON attrelid = object AND number IN (0, attnum)
    UNION ALL SELECT NULL, proname
    FROM used, LATERAL (SELECT * FROM pg_proc WHERE catalog = tableoid AND oid = object OFFSET 0) own
    WHERE prosqlbody IS NULL AND pronamespace NOT IN ('pg_catalog'::regnamespace, 'projection_engine'::regnamespace)
      AND NOT (provolatile = 'i' AND prolang IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal')))
    UNION ALL SELECT NULL, proname
    FROM (SELECT DISTINCT catalog, object FROM used) used, {_DEFINITION},
         regexp_matches(tree, ':funcid ([0-9]+)', 'g') called,
         LATERAL (SELECT proname FROM pg_proc WHERE oid = called[1]::oid AND proname ~
             '^((query|cursor|table|schema|database)_to_xml|ts_stat$|ts_rewrite$|pg_read_)' LIMIT 1) built_in
"""
# The relations that each view reads, also through other views.
_READ = """
    WITH RECURSIVE used (name, relation) AS (
        SELECT name, to_regclass(quote_ident(name))::oid FROM unnest(%s::text[]) name
        UNION SELECT name, refobjid FROM used JOIN pg_rewrite ON ev_class = relation
        JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = pg_rewrite.oid
        WHERE refclassid = 'pg_class'::regclass
    )
    SELECT name, array_agg(relname::text) FROM used JOIN pg_class ON oid = relation GROUP BY name
"""


@dataclass(frozen=True)
class Column:
    name: str
    sql_type: str
    nullable: bool
    comparable: bool  # Whether it can be filtered and ordered by.

    @classmethod
    def of(cls, name: str, sql_type: str, nullable: bool) -> "Column":
        return cls(name, sql_type, nullable, sql_type.startswith(_COMPARABLE) and not sql_type.endswith("]"))


@dataclass
class Relation:
    name: str
    kind: Kind
    columns: list[Column]
    key: list[str]  # Empty for a view that declares none.
    owner: str | None  # The column that says whose row it is: the ordering key's column, or else `user_id`.
    shared: bool  # Whether a token that is for one user may read all its rows.
    derived: bool = False  # Whether it is a derived table.

    def column(self, name: str) -> Column | None:
        return next((one for one in self.columns if one.name == name), None)

    def columns_for(self, group: Group) -> tuple[str, ...]:
        """See `Group.columns_in`."""
        owner = self.owner if self.kind == "table" else None
        return group.columns_in(self.name, [one.name for one in self.columns], owner)


def _declared(service: Service) -> Iterator[tuple[str, Maker, Table | None]]:
    for one in service.registry.makers:
        yield from ((table.name, one, table) for table in one.tables)
        yield from ((view, one, None) for view in one.views)


def every(service: Service) -> list[Relation]:
    return sorted((_relation(service, *one) for one in _declared(service)), key=lambda one: one.name)


def named(service: Service, name: str) -> Relation:
    if not (found := next((one for one in _declared(service) if one[0] == name), None)):
        raise NotFound(f"no table, view or rollup called {name!r} is declared; see GET /api/tables")
    return _relation(service, *found)


def _relation(service: Service, name: str, declarer: Maker, table: Table | None) -> Relation:
    shared, derived = name in service.registry.shared, name in service.registry.derived
    if table and table.is_owned and not isinstance(declarer, Rollup):
        return Relation(name, "table", _columns_of(table), list(table.key), table.owner, shared, derived)
    columns = _columns_of(table) if table else [Column.of(*row) for row in service.database.rows(_COLUMNS, [name])]
    if not columns:
        raise Problem(f"the view {name} does not exist yet; run `projections migrate`")
    owner = "user_id" if any((one.name, one.sql_type) == ("user_id", "text") for one in columns) else None
    key = list(table.key if table else declarer.view_keys.get(name, ()))
    if unknown := set(key).difference(one.name for one in columns):
        raise Problem(
            f"view_keys names {min(unknown)}, which {name} does not have; correct it, or run `projections migrate`"
        )
    columns = [replace(one, nullable=False) if one.name in key else one for one in columns]
    kind: Kind = "view" if not table else "rollup" if isinstance(declarer, Rollup) else "table"
    return Relation(name, kind, columns, key, owner, shared, derived)


def personal_columns(service: Service, relation: Relation) -> frozenset[str]:
    """A table's personal columns, or those that a view uses. A view that calls an opaque function may use any."""
    personal = {table.name: table.personal for table in service.registry.tables}
    if relation.kind != "view":
        return personal[relation.name]
    used = service.database.rows(_USED, [relation.name]) if service.registry.personal_columns else ()
    if any(table is None for table, _ in used):
        return service.registry.personal_columns
    return frozenset(column for table, column in used if column in personal.get(table, ()))


def opaque_functions(service: Service, relation: Relation) -> list[str]:
    """The functions that a view calls and that may read any column. See `_USED`."""
    return sorted({name for table, name in service.database.rows(_USED, [relation.name]) if table is None})


def read_by_views(service: Service) -> dict[str, list[str]]:
    return dict(service.database.rows(_READ, [arrays.array(service.registry.views)]))


def _columns_of(table: Table) -> list[Column]:
    return [Column.of(one.name, one.sql_type, one.nullable) for one in table.columns]


def quoted(name: str) -> str:
    """Quote a name for a statement that takes parameters. A view's column can have any name, even with a %."""
    return '"' + name.replace('"', '""').replace("%", "%%") + '"'
