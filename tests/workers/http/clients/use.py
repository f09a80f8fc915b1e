"""A user of the client that openapi-python-client makes: `use.py URL TOKEN`. Each ignore must be needed."""

import sys
from datetime import UTC, date, datetime
from typing import assert_type

from generated import AuthenticatedClient, models
from generated.api.events import append_events
from generated.api.tables import read_orders_rows, read_stock_rows, read_table, sync_tables
from generated.api.users import progress

AT = datetime(2024, 3, 1, 9, tzinfo=UTC)


def right(client: AuthenticatedClient) -> None:
    line = models.Line(sku="a", price="1.10")
    events: list[models.StockReceived | models.Ordered | models.ItemRecalled | models.Event] = [
        models.StockReceived(event_id="1", occurred_at=AT, sku="typed", quantity=5),
        models.Ordered(event_id="2", occurred_at=AT, user_id="typed", colour=models.Colour.GREEN, lines=[line], due=AT),
        models.ItemRecalled(
            event_id="3", occurred_at=AT, user_id="typed", item_id="i", progress_id="p", recall_quality=4
        ),
        models.Event(event_type="Undeclared", event_id="4", occurred_at=AT),
    ]
    for event in events:
        receipt = append_events.sync(client=client, body=event)
        assert isinstance(receipt, models.Receipt) and receipt.accepted == 1, receipt
    append_events.sync(client=client, body=list(events))

    stock = read_stock_rows.sync(client=client, sku=["typed"], available_gte=5)
    assert isinstance(stock, models.StockPage) and assert_type(stock.items[0].available, int) == 5
    orders = read_orders_rows.sync(client=client, user_id=["typed"], due_lte=AT, colour=[models.Colour.GREEN])
    assert isinstance(orders, models.OrdersPage)
    [order] = orders.items
    assert assert_type(order.colour, models.Colour) is models.Colour.GREEN
    assert (assert_type(order.due, datetime | None), assert_type(order.day, date | None)) == (AT, AT.date())
    assert (assert_type(order.total, float), assert_type(order.lines[0].price, str)) == (1.1, "1.10")
    synced = sync_tables.sync(client=client, body=models.SyncRequest(tables=["orders"], user_id="typed"))
    assert isinstance(synced, models.SyncAnswer) and isinstance(changes := synced.tables.orders, models.OrdersChanges)
    assert assert_type(changes.rows['["typed"]'], models.OrdersRow) == order
    assert isinstance(read_table.sync("stock", client=client), models.RowPage)
    found = progress.sync("projected", client=client)
    assert isinstance(found, models.Progress) and (found.total_reviews, found.last_study_date) == (1, AT.date())


def wrong(client: AuthenticatedClient, row: models.StockRow) -> None:
    models.StockReceived(event_id="1", occurred_at=AT, sku="a", quantity="five")  # type: ignore[arg-type]
    models.StockReceived(event_id="1", occurred_at=AT, sku="a")  # type: ignore[call-arg]
    read_stock_rows.sync(client=client, available_gte="one")  # type: ignore[arg-type]
    print(row.reserved)  # type: ignore[attr-defined]


with AuthenticatedClient(sys.argv[1], sys.argv[2], httpx_args={"trust_env": False}) as connected:
    right(connected)
