"""Declarations that put marker text into each kind of record. A marker's first word says who may see it."""

from datetime import UTC, datetime
from typing import Annotated

from models import Event, Group, Id, Live, Message, Mirror, Notify, Personal, Projector, RetryAfter, RetryPolicy, Row

words = Projector(
    "words",
    lanes=1,
    retry=RetryPolicy(0),
    views={"numbers": "SELECT user_id, ('SECRET_view ' || text)::int AS number FROM words"},
)
rule = Projector("rule", inline=True)
classes = Projector("classes", views={"greetings": "SELECT user_id, 'dear ' || email AS text FROM seats"})
echo = Live("echo", state=list)


class Said(Event, frozen=True):
    from_devices = True
    user_id: Id
    text: str


class Checked(Event, frozen=True):
    from_devices = True
    user_id: Id


class Seated(Event, frozen=True):
    user_id: Id
    class_id: Id
    note: str = ""
    email: Annotated[str | None, Personal] = None


class Seat(Row):
    table = "seats"
    user_id: str
    class_id: str = ""
    email: str | None = None


@classes.on
def seated(event: Seated, row: Seat):
    row.class_id, row.email = event.class_id, event.email


class Word(Row):
    table = "words"
    user_id: str
    text: str


class Check(Row):
    table = "checks"
    user_id: str


@words.on
def said(event: Said, row: Word):
    if event.text == "fail":
        raise ValueError("SECRET_fold")


@rule.on
def checked(event: Checked, row: Check):
    raise KeyError("SECRET_rule")


@echo.on
def echoed(event: Said, state: list, now: datetime):
    return event.text


def _messages(row):
    later = Message("SECRET_timer", "SECRET_planned", at=datetime(2999, 1, 1, tzinfo=UTC))
    return [Message("now", "SECRET_body"), later]


def _send(_):
    raise RetryAfter(1000, "SECRET_sender")


told = Notify("told", Word, _messages, _send)
copy = Mirror("copy", Word, _send)
teachers = Group("class", Seat, by="class_id")
classmates = Group("classmates", Seat, by="class_id", tables=[Seat])
