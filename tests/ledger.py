"""A projector with a column of every kind, each of which its events set."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from typing import Literal
from uuid import UUID

from msgspec import Struct, field

from models import Event, Export, Id, Instant, Message, Mirror, Money, Notify, Projector, RetryPolicy, Rollup, Row
from tests.events import event

ACCOUNT = UUID(int=7)


class Side(Enum):
    DEBIT = "debit"
    CREDIT = 'cre"dit\n'


class Level(IntEnum):
    LOW = 0
    HIGH = 1


class Line(Struct):
    price: Decimal
    at: datetime
    day: date
    side: Side
    notes: list[str] = []


@dataclass
class Totals:
    count: int = 0


class Booked(Event, frozen=True):
    user_id: Id
    account: UUID
    side: Side
    rate: Decimal
    term: timedelta
    price: Money
    at: Instant


class Booking(Row):
    table = "bookings"
    unique = (("user_id", "account", "side", "rate", "term", "totals"),)
    user_id: str
    account: UUID
    side: Side
    rate: Decimal
    term: timedelta
    total: Money = Decimal("0.00")
    waited: timedelta = timedelta(seconds=-1.5)
    level: Level = Level.LOW
    state: Literal["new", "used"] = "new"
    last: UUID | None = None
    seen: datetime | None = None
    weights: list[float] = []
    lines: list[Line] = []
    first: Line | None = None
    totals: Totals = field(default_factory=Totals)
    prices: dict[Side, Decimal] = {}


ledger = Projector("ledger", retry=RetryPolicy(0))


@ledger.on
def book(event: Booked, row: Booking) -> None:
    row.total += event.price
    row.waited += event.term
    row.level, row.state, row.last, row.seen = Level.HIGH, "used", event.account, event.at
    row.weights.append(float(event.price) / 3)
    for line in row.lines:
        line.notes.append(str(line.at.tzinfo is UTC))
    row.lines.append(Line(event.price, event.at, event.at.date(), event.side))
    row.first = row.first or Line(event.price, event.at, event.at.date(), event.side)
    row.totals.count += 1
    row.prices[event.side] = event.price


by_kind = Rollup(
    "bookings_by_kind",
    Booking,
    by=["account", "side", "term", "level", "state"],
    where=f"side != 'debit' and level == 1 and state in ('used',) and last == '{ACCOUNT}' and term < '-PT1H'",
    sums={"total": "total"},
)
notified, mirrored = [], []


def _messages(row):
    notified.append(row)
    return Message(f"booked-{row.totals.count}")


notify = Notify("bookings_notify", Booking, _messages, lambda _: None)
mirror = Mirror("bookings_mirror", Booking, mirrored.extend, batch_size=1)
exported = Export.of(Booking, "bookings")


def booked(user="ann", price="123456789012345678.10", **fields):
    usual = {
        "account": str(ACCOUNT),
        "side": Side.CREDIT.value,
        "rate": "0.1000000000000000000010",
        "term": "-P1DT0.5S",
    }
    return event("Booked", user_id=user, price=price, **usual | fields) | {"at": "2024-03-01T01:00:00+09:00"}
