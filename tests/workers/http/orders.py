"""An event, a table, a view, a rollup and a derived table with every kind of value, and names that clash."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Literal
from uuid import UUID

import msgspec

from models import Count, Event, Id, Instant, Money, Projector, Rollup, Row, derived

KINDS = """
    SELECT user_id, 1 AS small, total, ARRAY[total, NULL] AS totals, ARRAY[due] AS dues, ARRAY[token] AS tokens,
        due::timestamp AS wall, due::time AS clock, 'a'::varchar AS "Odd name", 'a'::bytea AS raw,
        to_json(tags) AS json, ARRAY[took] AS spans, point(1, 2) AS spot, 1.5::real AS "limit"
    FROM orders
"""
orders = Projector("orders", inline=True, views={"order_kinds": KINDS})


class Colour(Enum):
    RED = "red"
    GREEN = "green"


class Line(msgspec.Struct, frozen=True, rename="camel"):
    sku: Id
    price: Money
    unit_count: Count = 1
    parts: "tuple[Line, ...]" = ()


@dataclass(frozen=True)
class Column:
    """The API has one too."""

    at: tuple[int, str]


class Ordered(Event, frozen=True):
    from_devices = True
    user_id: Id
    lines: tuple[Line, ...]
    colour: Colour = Colour.RED
    size: Literal[1, 2] = 1
    due: Instant | None = None
    shelf: Column | None = None


class Receipt(Event, frozen=True):
    """The API has one too."""

    user_id: Id


class Order(Row):
    table = "orders"

    user_id: str
    colour: Colour = Colour.RED
    size: Literal[1, 2] | None = None
    total: Decimal = Decimal(0)
    due: datetime | None = None
    day: date | None = None
    took: timedelta = timedelta(seconds=90)
    token: UUID = UUID(int=1)
    paid: bool = False
    tags: list[str] = []
    counts: dict[str, int] = {}
    lines: list[Line] = []
    shelf: Column | None = None


@orders.on
def ordered(event: Ordered, row: Order) -> None:
    row.colour, row.size, row.lines, row.shelf = event.colour, event.size, list(event.lines), event.shelf
    row.due, row.day = event.due, event.due and event.due.date()
    row.total += sum(line.price for line in event.lines)
    row.tags, row.counts = [line.sku for line in event.lines], {line.sku: line.unit_count for line in event.lines}


class OrderedSku(Row):
    table = "ordered_skus"
    user_id: str
    sku: str


@derived
def skus(order: Order) -> Iterator[OrderedSku]:
    return (OrderedSku(order.user_id, sku) for sku in order.tags)


by_colour = Rollup("by_colour", Order, by=["colour"], count="orders", sums={"total": "total"}, maxima={"due": "due"})
