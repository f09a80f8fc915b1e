"""Types that only a backend may send."""

from models import Event, Id, ItemRecalled, Projector, Row

payments = Projector("payments", lanes=1)


class Paid(Event, frozen=True):
    user_id: Id


class Graded(ItemRecalled, frozen=True):
    pass


class Payments(Row):
    table = "payments"
    user_id: str
    times: int = 0


@payments.on
def paid(event: Paid, row: Payments):
    row.times += 1


@payments.on
def graded(event: Graded, row: Payments):
    pass
