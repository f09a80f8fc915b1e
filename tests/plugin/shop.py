"""A team's module for `a_teams_tests.py`, with the kinds of declaration that the examples lack."""

import os
from decimal import Decimal
from pathlib import Path
from time import sleep
from typing import Annotated
from uuid import UUID

from models import Event, Id, Message, Notify, Personal, Projector, Row

shop = Projector(
    "shop", views={"shop_days": "SELECT user_id, current_date AS day, 'CURRENT_DATE' AS word FROM wallets"}
)


class Paid(Event, frozen=True):
    user_id: Id
    amount: Decimal
    order: UUID | None = None
    email: Annotated[str | None, Personal(keep_days=30)] = None


class Wallet(Row):
    table = "wallets"
    user_id: str
    balance: Decimal = Decimal(0)
    order: UUID | None = None


@shop.on
def paid(event: Paid, wallet: Wallet) -> None:
    if event.user_id == "slow":
        sleep(99)
    if event.user_id == "broken":
        raise ValueError("no wallet for this user")
    wallet.balance, wallet.order = wallet.balance + event.amount, event.order


def welcome(wallet: Wallet) -> Message:
    return Message("welcome", {"user_id": wallet.user_id})


thanks = Notify("thanks", Wallet, welcome, lambda _: Path(os.environ["REAL_RECEIVER"]).touch())
