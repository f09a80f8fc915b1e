"""A table with values that are hard to show, and groups that read more or less of it."""

from decimal import Decimal

from models import Event, Group, Id, Projector, Row

ledger = Projector("ledger", views={"richest": "SELECT user_id, amount FROM balances"}, shared=["richest"])


class Booked(Event, frozen=True):
    user_id: Id
    team_id: Id
    amount: Decimal
    note: str | None = None


class Balance(Row):
    table = "balances"
    user_id: str
    team_id: str = ""
    amount: Decimal = Decimal(0)
    note: str | None = None


@ledger.on
def booked(event: Booked, row: Balance):
    row.team_id, row.amount, row.note = event.team_id, event.amount, event.note


teams = Group("team", Balance, by="team_id")
rivals = Group("rivals", Balance, by="team_id", tables=["learning_stats_daily"])
