"""The projector: each order earns a point for every 100 cents. Only the service loads this file."""

from models import Count, Event, Id, Projector, Row

wallets = Projector("wallets")


class OrderPlaced(Event, frozen=True):
    user_id: Id
    order_id: Id
    cents: Count


class Wallet(Row):
    table = "wallets"

    user_id: str
    points: int = 0


@wallets.on
def placed(event: OrderPlaced, wallet: Wallet) -> None:
    wallet.points += event.cents // 100
