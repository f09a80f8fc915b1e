from decimal import Decimal
from typing import Annotated

from models import Event, Id, Personal, Projector, Row


class Paid(Event, frozen=True):
    user_id: Id
    amount: Decimal
    email: Annotated[str | None, Personal(keep_days=90)] = None


class Wallet(Row):
    table = "wallets"
    user_id: str
    balance: Decimal = Decimal(0)
    email: Annotated[str | None, Personal] = None


wallet = Projector("wallet", time_order=True)


@wallet.on
def paid(event: Paid, row: Wallet) -> None:
    row.balance += event.amount
    row.email = event.email or row.email
