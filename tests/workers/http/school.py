"""Types that only a backend may send, and one that a device may send but a rule refuses."""

from models import Event, Id, ItemRecalled, Projector, Refused, Row

payments = Projector("payments", lanes=1)
claims = Projector("claims", inline=True)
REFUSING = True


class Paid(Event, frozen=True):
    user_id: Id


class Graded(ItemRecalled, frozen=True):
    pass


class Claimed(Event, frozen=True):
    from_devices = True
    user_id: Id


class Claim(Row):
    table = "claims"
    user_id: str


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


@claims.on
def claimed(event: Claimed, row: Claim):
    if REFUSING:
        raise Refused("not now")
