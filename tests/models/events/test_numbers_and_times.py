"""Money, numbers of 64 bits, and times in UTC, on each of the codec's paths."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, NamedTuple, TypedDict

import msgspec
import pytest

from models import Event, Id, Instant, Int64, Money
from models.errors import Invalid
from models.events.message import Message
from models.events.parsing import Parser
from models.events.sameness import Arrivals

EXACT, TOKYO, IN_UTC = "123456789012345678.123456780", "2024-03-01T09:00:00+09:00", datetime(2024, 3, 1, tzinfo=UTC)


class Part(msgspec.Struct, frozen=True):
    price: Decimal | None = None
    at: datetime | None = None
    weight: float = 0
    more: Any = None
    parts: list["Part"] = []


@dataclass(frozen=True)
class Stay:
    since: Instant


class Pair(NamedTuple):
    at: datetime


class Named(TypedDict):
    at: datetime


class Paid(Event, frozen=True):
    user_id: Id
    price: Money = Decimal(0)
    size: Int64 = 0
    part: Part | None = None
    at: datetime | None = None
    others: tuple[Stay, Pair, Named, dict[datetime, frozenset[Instant]]] | None = None
    wall_clock: Annotated[datetime, msgspec.Meta(tz=False)] | None = None

    def __post_init__(self):
        assert self.price > -(10**19)


class Repriced(Paid, frozen=True):
    @staticmethod
    def upcast(fields):
        return {"price": fields.get("cost")} | fields


PARSER = Parser([Paid, Repriced])
FORMS = {
    "plain": '{"event_type": "Paid", "user_id": "ann", %s}',
    "field by field": '{"event_type": "Paid", "user_id": 7, %s}',
    "respelled": '{"eventType": "Paid", "data": {"userId": "ann", %s}}',
    "upcast": '{"event_type": "Repriced", "user_id": "ann", %s}',
}
in_each_form = pytest.mark.parametrize("form", FORMS)


def text(form, fields):
    return FORMS[form] % f'"event_id": "e", "occurred_at": "{TOKYO}", {fields}'


def parsed(form, fields):
    return PARSER.parse(Message(text(form, fields).encode()))


def both_reads(form, fields):
    new = parsed(form, fields)
    return new.event, PARSER.codec.decode(new.event_type, new.text)


@in_each_form
@pytest.mark.parametrize("sent", [EXACT, f'"{EXACT}"'])
def test_no_digit_is_lost(form, sent):
    part = f'{{"parts": [{{"price": {sent}, "weight": 0.1, "more": [0.1]}}]}}'
    for event in both_reads(form, f'"price": {sent}, "size": "{2**63 - 1}", "part": {part}'):
        inner = event.part.parts[0]
        assert (str(event.price), str(inner.price), event.size) == (EXACT, EXACT, 2**63 - 1)
        assert (inner.weight, inner.more) == (0.1, [0.1])


def test_an_upcaster_passes_on_every_digit():
    assert str(parsed("upcast", f'"cost": {EXACT}').event.price) == EXACT


def test_the_spelling_of_a_decimal_is_not_content():
    copies = [parsed("plain", f'"price": {sent}') for sent in ("1.5", "1.50", '"15e-1"', "1.500000001")]
    found = Arrivals().sort_out(copies)
    assert (len(found.new), len(found.duplicates), len(found.conflicts)) == (1, 2, 1)


@in_each_form
def test_a_rejection_names_the_field_and_the_cause(form):
    for fields, reason in [
        *((f'"price": "{sent}"', "price is not a finite number") for sent in ("NaN", "sNaN", "-Infinity")),
        ('"part": {"parts": [{}, {"price": "NaN"}]}', "part.parts[1].price is not a finite number"),
        ('"part": {"price": 1e999999}', "part.price is too large; the limit is 100 digits before the point"),
        ('"part": {"price": "0e-999999"}', "part.price has more than 100 digits after the point"),
        ('"price": 1e18', "price is too large; the limit is 18 digits before the point"),
        ('"price": 0.30000000000000004', "price has more than 9 digits after the point"),
        ('"price": "1,50"', 'price must be a number, not "1,50"'),
        (f'"size": {2**63}', "size is too large; the limit is 9,223,372,036,854,775,807"),
        ('"size": 9007199254740993.0', "size is too large to be written with a fraction or an exponent"),
        ('"part": {"at": "2024-03-01T09:00:00"}', "part.at has no UTC offset"),
    ]:
        with pytest.raises(Invalid) as refusal:
            parsed(form, fields)
        assert str(refusal.value).startswith(reason)


@in_each_form
def test_every_time_is_in_utc(form):
    others = [{"since": TOKYO}, [TOKYO], {"at": TOKYO}, {TOKYO: [TOKYO]}]
    sent = {"at": TOKYO, "part": {"parts": [{"at": TOKYO}]}, "others": others, "wall_clock": TOKYO[:19]}
    for event in both_reads(form, json.dumps(sent)[1:-1]):
        stay, pair, named, sets = event.others
        times = [event.occurred_at, event.at, event.part.parts[0].at, stay.since, pair.at, named["at"], *sets]
        assert [(at, at.tzinfo) for at in (*times, *sets[IN_UTC])] == [(IN_UTC, UTC)] * 8
        assert event.wall_clock.isoformat() == TOKYO[:19]


def test_what_an_earlier_release_accepted_can_still_be_read_and_compared():
    stored = text("plain", '"at": "2024-03-01T00:00:00", "part": {"price": "sNaN", "at": "9999-12-31T23:00:00-05:00"}')
    event = PARSER.codec.decode("Paid", stored)
    assert (event.at, event.part.at) == (IN_UTC, datetime.max.replace(tzinfo=UTC))
    assert event.part.price != 1
    assert PARSER.codec.envelope("Paid", stored).occurred_at.tzinfo is UTC
