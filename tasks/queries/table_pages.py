"""Reading a declared table, view or rollup in pages. A cursor holds the last row's place in the order."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec

from models.projection.intervals import interval_in, interval_text
from tasks.db.database import Statements
from tasks.db.errors import BadRequest, Problem, TooSlow, Unwritable
from tasks.queries.relations import Column, Relation, quoted
from tasks.queries.sights import Sql
from tasks.runtime.service import Service

PAGE_BYTES = 8 * 2**20
COMPARISONS = {"eq": "IN", "gt": ">", "gte": ">=", "lt": "<", "lte": "<=", "null": "IS"}
_VIEW_ORDER_COLUMNS = 3

_Place = list[str | None]  # A row's values in the columns of the order, as text.


class _Term(NamedTuple):
    sql: str
    descending: bool
    nullable: bool

    @property
    def order(self) -> str:
        return self.sql + (" DESC" if self.descending else "") + (" NULLS LAST" if self.nullable else "")


class _Cursor(msgspec.Struct, array_like=True):
    order: str
    place: _Place
    equals: int  # How many rows at that place were already returned. A view can have the same row twice.


@dataclass
class RowPage:
    items: list[dict[str, Any]]
    next_cursor: str | None


def read(
    service: Service,
    relation: Relation,
    source: Sql,
    filters: Mapping[str, Sequence[str]],
    order: str,
    limit: int,
    cursor: str | None,
) -> RowPage:
    """Read one page. A filter's name is like `points` or `points.gte`, and `order` is like `-points,week`."""
    terms, label = _terms(relation, order), f"{relation.name} {order}"
    after = _decoded(cursor, label, len(terms)) if cursor else _Cursor(label, [], 0)
    conditions = [_condition(relation, name, values) for name, values in filters.items()]
    found = _fetch(service, relation, source, terms, conditions, after.place, limit + after.equals + 1)
    given = len(list(takewhile(lambda row: row[0] == after.place, found[: after.equals])))
    page, size = found[given : given + 1], 0
    for row in found[given + 1 : given + limit]:
        if (size := size + row[1]) > PAGE_BYTES:
            break
        page.append(row)
    end = given + len(page)
    more = end < len(found) or (bool(found) and sum(row[1] for row in found) > PAGE_BYTES)
    following = (
        _Cursor(label, page[-1][0], sum(row[0] == page[-1][0] for row in found[:end])) if page and more else None
    )
    items = [dict(zip((column.name for column in relation.columns), row[2:], strict=True)) for row in page]
    return RowPage(items, urlsafe_b64encode(msgspec.json.encode(following)).decode().rstrip("=") if following else None)


def _decoded(cursor: str, label: str, width: int) -> _Cursor:
    try:
        found = msgspec.json.decode(urlsafe_b64decode(cursor + "=="), type=_Cursor)
    except (ValueError, msgspec.DecodeError):
        raise BadRequest("the cursor cannot be read; give the last page's next_cursor as it is") from None
    if found.order != label or len(found.place) != width or not 0 < found.equals < 10**6:
        raise BadRequest("the cursor is from another table or order; start again without it")
    return found


def _column(relation: Relation, name: str) -> Column:
    if (column := relation.column(name)) is None:
        names = ", ".join(one.name for one in relation.columns)
        raise BadRequest(f"{relation.name} has no column {name[:100]!r}; it has {names}")
    if not column.comparable:
        raise BadRequest(f"{name} is of the type {column.sql_type}, which cannot be filtered or ordered by")
    return column


def _terms(relation: Relation, order: str) -> list[_Term]:
    """The order that was asked for, followed by enough columns to make it deterministic."""
    wanted = {part.strip().removeprefix("-"): part.strip().startswith("-") for part in order.split(",") if order}
    leading = [one.name for one in relation.columns if one.comparable][:_VIEW_ORDER_COLUMNS]
    last = next(reversed(wanted.values()), False)
    wanted |= {name: last for name in relation.key or leading if name not in wanted}
    terms = [_Term(quoted(name), down, _column(relation, name).nullable) for name, down in wanted.items()]
    return terms if relation.key else [*terms, _Term('md5("Row"::text)', last, False)]


def _condition(relation: Relation, name: str, values: Sequence[str]) -> Sql:
    column, _, comparison = (name, "", "eq") if relation.column(name) or "." not in name else name.rpartition(".")
    sql = quoted(_column(relation, column).name)
    if comparison not in COMPARISONS:
        raise BadRequest(f"there is no comparison {comparison[:20]!r}; there are {', '.join(COMPARISONS)}")
    if _column(relation, column).sql_type == "interval":
        values = list(map(_as_interval, values))
    if comparison == "eq":
        return Sql(f"{sql} IN %s", (tuple(values),))
    if len(values) > 1:
        raise BadRequest(f"{name} is given {len(values)} times; give it once")
    if comparison != "null":
        return Sql(f"{sql} {COMPARISONS[comparison]} %s", tuple(values))
    if values[0] not in ("true", "false"):
        raise BadRequest(f"{name} must be true or false")
    return Sql(f"{sql} IS NULL" if values[0] == "true" else f"{sql} IS NOT NULL")


def _as_interval(text: str) -> str:
    """Convert an interval from the form that the API returns. PostgreSQL parses any other form itself."""
    with suppress(ValueError, OverflowError, msgspec.ValidationError):
        return interval_text(interval_in(text))
    return text


def _at_or_after(terms: Sequence[_Term], place: _Place) -> Sql:
    """The condition for the rows at this place or after it. NULL comes last in either direction."""
    if not terms:
        return Sql("true")
    (term, value), (rest, values) = (terms[0], place[0]), _at_or_after(terms[1:], place[1:])
    if value is None:
        return Sql(f"({term.sql} IS NULL AND {rest})", values)
    later = f"{term.sql} {'<' if term.descending else '>'} %s" + (f" OR {term.sql} IS NULL" if term.nullable else "")
    return Sql(f"({later} OR ({term.sql} = %s AND {rest}))", (value, value, *values))


def _ranges(terms: Sequence[_Term], place: _Place) -> Iterator[list[Sql]]:
    """Conditions for the remaining rows, split into ranges that an index on the first column can serve."""
    first = terms[0]
    if not place:
        yield []
        return
    if place[0] is not None:
        yield [_at_or_after(terms, place), Sql(f"{first.sql} {'<=' if first.descending else '>='} %s", (place[0],))]
    if first.nullable:
        yield [_at_or_after(terms, place), Sql(f"{first.sql} IS NULL")]


def _fetch(
    service: Service,
    relation: Relation,
    source: Sql,
    terms: list[_Term],
    conditions: list[Sql],
    place: _Place,
    limit: int,
) -> list[tuple[Any, ...]]:
    """Each row's place, its size and its columns."""
    order = ", ".join(one.order for one in terms)
    places, columns = (f"{one.sql}::text" for one in terms), ", ".join(quoted(one.name) for one in relation.columns)
    selected = f'ARRAY[{", ".join(places)}] AS "Place", octet_length("Row"::text) AS "Size", {columns}'
    found: list[tuple[Any, ...]] = []
    try:
        with service.database.transaction(snapshot=True, by_key=False) as tx:
            tx.limit_statements(service.timing.table_read)
            for bounds in _ranges(terms, place):
                where = " AND ".join(sql for sql, _ in (*conditions, *bounds)) or "true"
                values = [one for _, own in (source, *conditions, *bounds) for one in own]
                page = f'SELECT {selected} FROM {source.text} "Row" WHERE {where} ORDER BY {order} LIMIT %s'
                if conditions or bounds:
                    _check_values(tx, page, values)
                sized = f'SELECT *, sum("Size") OVER (ROWS UNBOUNDED PRECEDING) - "Size" AS "Before" FROM ({page}) page'
                bounded = f'SELECT "Place", "Size", {columns} FROM ({sized}) sized WHERE "Before" <= {PAGE_BYTES}'
                found += tx.rows(bounded, [*values, limit - len(found)])
                if len(found) == limit or sum(row[1] for row in found) > PAGE_BYTES:
                    break
    except TooSlow:
        limits = f"{service.timing.table_read:g} s, or the database's statement_timeout"
        raise Problem(f"reading {relation.name} took over {limits}; filter and order by indexed columns") from None
    except Unwritable as error:
        raise Problem(f"{relation.name} cannot be read: {error}") from None
    return found


def _check_values(tx: Statements, page: str, values: list[Any]) -> None:
    """Run the query with LIMIT 0. An error then comes from the request's values, and not from the view's rows."""
    try:
        tx.run(page, [*values, 0])
    except Unwritable as error:
        raise BadRequest(f"a filter or the cursor does not fit its column: {error}") from None
