"""Declarations whose code quotes a personal value wherever it can fail. An event's `fail` says where."""

import logging
from datetime import date, datetime
from enum import Enum
from typing import Annotated

import msgspec

from models import (
    Delivery,
    Event,
    Id,
    Live,
    Message,
    Mirror,
    Notify,
    Personal,
    Projector,
    Refused,
    RetryAfter,
    RetryPolicy,
    Rollup,
    Row,
    RowChange,
    derived,
    reader,
)

log = logging.getLogger(__name__)

contacts = Projector("contacts", lanes=1, retry=RetryPolicy(0))
logins = Projector("logins", inline=True)
watching = Live("watching", state=list)


class Diet(Enum):
    ANY = "any"


class Address(msgspec.Struct):
    street: str
    floor: int = 0

    def __post_init__(self):
        if self.floor < 0:
            raise KeyError(self.street)


class Joined(Event, frozen=True):
    user_id: Id
    fail: str = ""
    email: Annotated[Annotated[str, msgspec.Meta(max_length=100)] | None, Personal] = None
    age: Annotated[int | None, Personal] = None
    born: Annotated[date | None, Personal] = None
    seen: Annotated[Annotated[datetime, msgspec.Meta(tz=True)] | None, Personal] = None
    diet: Annotated[Diet | None, Personal] = None
    address: Annotated[Address | None, Personal] = None
    phones: Annotated[dict[str, int] | None, Personal] = None

    def __post_init__(self):
        if self.fail == "post_init":
            raise ValueError(f"cannot take {self.email} or {self.born!r}")

    def check(self, received_at):
        if self.fail == "check":
            raise LookupError(self.email.upper(), self.born)


class Renamed(Event, frozen=True):
    user_id: Id
    email: Annotated[str | None, Personal] = None

    @staticmethod
    def upcast(fields):
        return fields | {"email": int(fields.pop("mail"))} if "mail" in fields else fields


class Registered(Event, frozen=True):
    user_id: Id
    fail: str = ""
    email: Annotated[str | None, Personal] = None


@reader
def of_lines(data, attributes):
    if data.startswith((b"line", b'{"line"')):
        raise ValueError(f"cannot read {data!r} with {attributes}")


class Contact(Row):
    table = "contacts"
    user_id: str
    fail: str = ""
    email: str | None = None  # It inherits the mark.
    nickname: Annotated[str | None, Personal] = None
    diet: Annotated[Diet | None, Personal] = None
    number: int = 0


class Login(Row):
    table = "logins"
    unique = (("email",),)
    user_id: str
    email: Annotated[str | None, Personal] = None


@contacts.on
def joined(event: Joined, row: Contact):
    old, row.email, row.fail = row.email, event.email, event.fail
    row.nickname = event.email and event.email.partition("@")[0]
    if event.fail == "fold":
        log.warning("%r cannot change %r", event, row)
        try:
            raise KeyError(old)
        except KeyError as error:
            error.add_note(f"{row.nickname}: was {old}")
            raise ExceptionGroup(f"{event} {row} {event.email}", [error, OSError(2, "lost", event.email)]) from error
    if event.fail == "cannot hold":
        row.diet = event.email
    if event.fail == "other column":
        row.number = event.email


@logins.on
def registered(event: Registered, row: Login):
    if event.fail:
        raise (Refused if event.fail == "refuse" else RuntimeError)(f"we do not serve {event.email}")
    row.email = event.email


@watching.on
def watched(event: Joined, state: list, now: datetime):
    raise ValueError(event.email)


by_email = Rollup("by_email", Contact, by=["email"], count="people")


class Greeting(Row):
    table = "greetings"
    user_id: str
    number: int = 0


@derived
def greeting(contact: Contact) -> Greeting:
    if contact.fail == "derived":
        raise ValueError(f"cannot greet {contact.nickname}")
    return Greeting(contact.user_id, contact.email if contact.fail == "derived column" else 0)


def messages(contact: Contact):
    if contact.fail == "messages":
        raise ValueError(f"nothing to tell {contact.email}")
    return Message("welcome", {"to": contact.email, "how": len(contact.fail)}) if "send" in contact.fail else None


def send(delivery: Delivery):
    answer = f"the receiver does not know {delivery.body['to']}"
    raise RetryAfter(0, answer) if delivery.body["how"] == len("send") else OSError(answer)


def copy(changes: list[RowChange]):
    for change in (one for one in changes if one.row and one.row.fail == "mirror"):
        raise Refused(f"the index refuses {change.row.email} in {changes}")


welcome = Notify("welcome", Contact, messages, send, first_delay=60)
index = Mirror("index", Contact, copy, batch_size=1, first_delay=60)
