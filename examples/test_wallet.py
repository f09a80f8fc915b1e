from decimal import Decimal

from wallet import Paid, Wallet, wallet

from models.testing import check_any_order, event, given

EVENTS = [
    event(Paid, "2025-01-06T08:00:00Z", user_id="ann", amount="9.99", email="old@example.com"),
    event(Paid, "2025-01-07T08:00:00Z", user_id="ann", amount="0.01", email="ann@example.com"),
    event(Paid, "2025-01-08T08:00:00Z", user_id="ann", amount="5"),
]


def test_a_wallet_has_the_sum_and_the_latest_email():
    given(wallet, EVENTS).expect(Wallet("ann", Decimal(15), "ann@example.com"))


def test_the_order_of_arrival_changes_nothing():
    check_any_order(wallet, EVENTS)
