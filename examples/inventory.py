"""Inline: stock that never goes below zero, however many buyers reserve at once."""

from models import Count, Event, Id, Projector, Refused, Row

inventory = Projector("inventory", inline=True)


class StockReceived(Event, frozen=True, tag="com.acme.stock.received"):
    keyed_by = "sku"
    sku: Id
    quantity: Count


class StockReserved(Event, frozen=True, tag="com.acme.stock.reserved"):
    keyed_by = "sku"
    sku: Id
    quantity: Count


class Stock(Row):
    table = "stock"

    sku: str
    available: int = 0


@inventory.on
def received(event: StockReceived, stock: Stock) -> None:
    stock.available += event.quantity


@inventory.on
def reserved(event: StockReserved, stock: Stock) -> None:
    if event.quantity > stock.available:
        raise Refused(f"only {stock.available} in stock")
    stock.available -= event.quantity
