"""Events with personal fields, in every kind of projector that can copy one."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated

from models import Event, Id, Message, Notify, Personal, Projector, Refused, Row, derived, reader
from tests.events import event

Email = Annotated[str | None, Personal(keep_days=90)]


class Bought(Event, frozen=True):
    user_id: Id
    cents: int
    note: str | None = None
    email: Email = None
    phone: Annotated[str | None, Personal(keep_days=10)] = None
    name: Annotated[str | None, Personal] = None

    @staticmethod
    def upcast(fields):
        if "mail" in fields:
            fields["email"] = fields.pop("mail").lower()
        return fields


class Invited(Event, frozen=True):
    user_id: Id
    text: str
    email: Email = None
    link: str | None = None

    def __post_init__(self):
        if not (self.email or self.link):
            raise ValueError("it needs an email or a link")


class Buyer(Row):
    table = "buyers"
    user_id: str
    cents: int = 0
    note: str | None = None
    email: Annotated[str | None, Personal] = None
    phone: str | None = None


class Contact(Row):
    table = "contacts"
    unique = (("email",),)
    user_id: str
    email: str | None = None


class Label(Row):
    table = "labels"
    user_id: str
    text: str = ""


buyers, contacts = Projector("buyers", time_order=True), Projector("contacts", inline=True)


@buyers.on
def bought(event: Bought, row: Buyer):
    if event.cents == 13:
        raise ValueError(f"unlucky {event.note}")
    row.cents += event.cents
    row.note, row.email, row.phone = event.note or row.note, event.email or row.email, event.phone or row.phone


@contacts.on
def contacted(event: Bought, row: Contact):
    row.email = max(row.email or "", event.email or "") or None


@derived
def labelled(buyer: Buyer) -> Iterator[Label]:
    yield Label(buyer.user_id, f"{buyer.note} {buyer.email}")


def _send(delivery):
    if "refuse" in str(delivery.body):
        raise Refused(f"no such note: {delivery.body['note']}")
    sent.append(delivery.body)


def _receipts(buyer):
    return [Message(f"paid-{buyer.cents}", {"to": buyer.email, "note": buyer.note})]


sent = []
receipts = Notify("receipts", Buyer, _receipts, _send)


@reader
def compact(data, attributes):
    if data.startswith(b"\x01"):
        event_id, at, user, email, _ = data[1:].decode().split("|")
        fields = {"event_id": event_id, "occurred_at": at, "user_id": user, "cents": 1, "email": email or None}
        return fields | {"event_type": "Bought"}
    return None


def days_ago(days):
    return (datetime.now(UTC) - timedelta(days=days)).isoformat()


def buy(user="ann", days=0, **fields):
    return event("Bought", days_ago(days), **{"user_id": user, "cents": 5} | fields)


def amend(target, **fields):
    return event("projections.Amended", days_ago(0), event=target | fields)
