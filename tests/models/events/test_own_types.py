"""A team's own event classes: names, keys, nested values and upcasters."""

import enum
import json
from datetime import UTC, datetime
from typing import Literal

import msgspec
import pytest

from models import Amount, Count, Event, Id, Instant
from models.errors import BadDeclaration, Invalid
from models.events.message import Message
from models.events.parsing import Parser
from tests.events import event


class Shipping(enum.Enum):
    NEXT_DAY = "next_day"
    SLOW = "slow"


class Line(msgspec.Struct, frozen=True):
    sku: Id
    quantity: Count
    unit_price: Amount = 0
    ships_at: Instant | None = None


class OrderPlaced(Event, frozen=True, tag="com.acme.order.placed"):
    keyed_by = "order_id"
    order_id: Id
    lines: list[Line] = []
    gifts: dict[str, list[Id]] = {}
    shipping: Shipping = Shipping.SLOW
    channel: Literal["InStore", "Web"] = "Web"
    source: str | None = None


class Renamed(Event, frozen=True, rename="camel"):
    user_id: Id
    daily_minutes: Count


class Document(Event, frozen=True):
    user_id: Id
    id: Id
    data: dict[str, int]


class GoalSet(Event, frozen=True):
    user_id: Id
    daily_minutes: Count
    until: Instant | None = None
    reward: Line | None = None
    weekly_minutes: Count = 0

    @staticmethod
    def upcast(fields):
        if fields.get("schema_version", 1) < 2:
            fields["daily_minutes"] = fields.pop("minutes")
            fields["weekly_minutes"] = fields.pop("week_minutes", None)
            fields.pop("until", None)
        return fields


PARSER = Parser([OrderPlaced, Renamed, Document, GoalSet])


def parse(sent):
    parsed = PARSER.parse(Message(json.dumps(sent).encode()))
    assert PARSER.codec.decode(parsed.event_type, parsed.text) == parsed.event
    return parsed


def order(**fields):
    return event("com.acme.order.placed", order_id=7, **fields)


def test_a_class_decides_its_name_and_its_key():
    read = parse(order(user_id="buyer"))
    assert (type(read.event), read.ordering_key) == (OrderPlaced, "order:7")
    assert parse(event("Renamed", userId="ann", dailyMinutes=1, item_id="x")).ordering_key == "user:ann"
    assert parse(event("renamed", user_id="ann", daily_minutes=1)).event.daily_minutes == 1


def test_nested_values_follow_the_rules_and_take_other_forms():
    lines = [{"sku": 42, "quantity": "3", "unitPrice": "2.5", "ShipsAt": 1709283600000}, {"sku": "b", "quantity": 1.0}]
    read = parse(order(lines=lines, gifts={"a": [1]}, shipping="SHIPPING_NEXT_DAY", channel="in-store")).event
    assert read.lines == [Line("42", 3, 2.5, datetime(2024, 3, 1, 9, tzinfo=UTC)), Line("b", 1)]
    assert (read.gifts, read.shipping, read.channel) == ({"a": ["1"]}, Shipping.NEXT_DAY, "InStore")


def test_an_optional_nested_field_in_another_spelling_is_not_ignored():
    assert parse(order(lines=[{"sku": "a", "quantity": 1, "unitPrice": 2}])).event.lines[0].unit_price == 2


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"lines": [{"sku": "a", "quantity": 1}, {"sku": "", "quantity": 1}]}, "lines[1].sku is empty"),
        ({"lines": [{"sku": "a\0", "quantity": 1}]}, "lines[0].sku contains NUL"),
        ({"lines": [{"sku": "a"}]}, "lines[0].quantity is missing; protobuf"),
        ({"lines": [{"sku": "a", "quantity": -1}]}, "lines[0].quantity is negative"),
        ({"lines": [{"sku": "a", "quantity": 1, "ships_at": "2024-03-01 09:00"}]}, "lines[0].ships_at has no UTC"),
        ({"gifts": {"a": [True]}}, 'gifts["a"][0] must be text or an integer'),
    ],
)
def test_a_nested_reason_gives_the_path(fields, cause):
    with pytest.raises(Invalid) as rejected:
        parse(order(**fields))
    assert str(rejected.value).startswith(cause)


def test_a_class_may_declare_the_names_that_envelopes_use():
    fields, context = {"user_id": "ann", "id": "doc", "data": {"a": 1}}, {"id": "e", "time": "2024-03-01T09:00:00Z"}
    flat = parse(event("Document", event_id="e", **fields)).event
    assert parse(context | {"type": "Document", "data": fields}).event == flat
    assert parse({"type": "Document", "event_id": "e", "time": context["time"], **fields}).event == flat
    cloudevent = context | {"specversion": "1.0", "source": "/shop", "type": "com.acme.order.placed"}
    assert parse(cloudevent | {"data": {"order_id": 7}}).event.source is None


def test_an_upcaster_sees_an_old_version_s_values_as_they_were_sent():
    assert parse(event("GoalSet", userId="ann", minutes=10, until="20240301")).event.daily_minutes == 10
    assert parse(event("GoalSet", user_id="ann", dailyMinutes=20, schema_version=2, until=0)).event.until.year == 1970
    with pytest.raises(Invalid, match=r"GoalSet.upcast raised KeyError\('minutes'\)"):
        parse(event("GoalSet", user_id="ann"))


def test_an_upcaster_changes_neither_the_other_forms_nor_the_notices():
    new = event("GoalSet", user_id="ann", daily_minutes=1, schema_version=2)
    read = parse(new | {"reward": {"sku": "a", "quantity": 1, "unitPrice": 2}, "until": "0001-01-01T00:00:00Z"}).event
    assert (read.reward.unit_price, read.until) == (2, None)
    assert [notice.kind for notice in parse(new | {"week_minutes": 5}).notices] == ["ignored_field"]
    assert parse(event("GoalSet", user_id="ann", minutes=1, week_minutes=5)).notices == ()


def test_a_key_that_is_no_required_id_is_refused_at_load():
    class Loose(Event, frozen=True):
        keyed_by = "sku"
        sku: Id | None = None

    with pytest.raises(BadDeclaration, match="declared as `sku: Id`"):
        Parser([Loose])
