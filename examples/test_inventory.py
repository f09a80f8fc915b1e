from inventory import Stock, StockReceived, StockReserved, inventory

from models.testing import event, given


def test_a_reservation_beyond_the_stock_is_refused():
    events = [
        event(StockReceived, sku="tea", quantity=3),
        event(StockReserved, sku="tea", quantity=2, user_id="ann"),
        event(StockReserved, sku="tea", quantity=2, user_id="bo"),
    ]
    given(inventory, events).expect(Stock("tea", available=1), refused=["only 1 in stock"])
