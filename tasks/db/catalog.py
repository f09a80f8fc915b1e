"""Reading projectors' tables and views from PostgreSQL's catalog, in one query that locks none of them."""

from collections.abc import Iterable
from dataclasses import dataclass

from tasks.db.database import Statements
from tasks.db.errors import Problem

MARK = "Kept by a projector."  # The comment on every projector's table or view starts with this text.

_RELATIONS = """
    SELECT name, coalesce(obj_description(relation, 'pg_class'), ''),
           (SELECT coalesce(json_agg(json_build_array(attname, format_type(atttypid, atttypmod), attnotnull, atthasdef)
                                     ORDER BY attnum), '[]')
            FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped),
           ARRAY(SELECT attname::text FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid
                 WHERE conrelid = relation AND contype = 'p' AND attnum = ANY(conkey)
                 ORDER BY array_position(conkey, attnum)),
           ARRAY(SELECT (SELECT relname::text FROM pg_class WHERE oid = indexrelid)
                 FROM pg_index WHERE indrelid = relation)
    FROM unnest(%s::text[]) name, to_regclass(quote_ident(name)) relation WHERE relation IS NOT NULL
"""


@dataclass(frozen=True)
class StoredColumn:
    sql_type: str
    not_null: bool
    has_default: bool


@dataclass(frozen=True)
class Stored:
    columns: dict[str, StoredColumn]
    key: tuple[str, ...]
    indexes: frozenset[str]


def read(tx: Statements, names: Iterable[str]) -> dict[str, Stored]:
    """The named tables and views that exist. Raises `Problem` if one of them does not belong to a projector.

    The database may be shared, and a rebuild would empty a table that only happens to have the same name.
    """
    found = {}
    for name, comment, columns, key, indexes in tx.rows(_RELATIONS, [list(names)]):
        if not comment.startswith(MARK):
            raise Problem(
                f"the database already has a table or view called {name}; choose another name, "
                f"or hand it over to the projector by giving it the comment '{MARK}'"
            )
        found[name] = Stored({one: StoredColumn(*rest) for one, *rest in columns}, tuple(key), frozenset(indexes))
    return found
