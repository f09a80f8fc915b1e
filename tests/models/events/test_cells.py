import json
from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

import msgspec
import pytest

from models import Amount, Count, Event, Id, Instant, Money
from models.errors import Invalid
from models.events.cells import ROW
from models.events.message import Message
from models.events.parsing import Parser


class Line(msgspec.Struct, frozen=True):
    sku: Id
    count: Count


class Ordered(Event, frozen=True):
    user_id: Id
    count: Count
    gift: bool | None = None
    weight: Amount | None = None
    price: Money | None = None
    size: Literal[1, 2] | None = None
    note: str | None = None
    due: Instant | None = None
    tags: tuple[str, ...] = ()
    flags: tuple[bool, ...] = ()
    lines: tuple[Line, ...] = ()
    first: Line | None = None


PARSER = Parser([Ordered])
CELLS = {"event_type": "Ordered", "event_id": "1", "occurred_at": "2025-01-06 09:00:00 UTC", "user_id": "007"}


def read(separator=",", **cells):
    """A time as BigQuery prints it needs the slow way, and a plain one does not. Both must agree."""
    slow, quick = (CELLS | {"count": "1"} | at | cells for at in ({}, {"occurred_at": "2025-01-06T09:00:00Z"}))
    parsed = PARSER.parse(Message(json.dumps(quick).encode(), {ROW: separator}))
    assert parsed.event == PARSER.parse(Message(json.dumps(slow).encode(), {ROW: separator})).event
    assert parsed.rewritten and parsed.event == PARSER.codec.decode(parsed.event_type, parsed.text)
    return parsed.event


@pytest.mark.parametrize(
    ("name", "cell", "value"),
    [
        ("user_id", "007", "007"),
        ("gift", "TRUE", True),
        ("gift", "f", False),
        ("count", "5.0", 5),
        ("weight", "12,5", 12.5),
        ("weight", "0,125", 0.125),
        ("weight", "1.234", 1.234),
        ("price", "12345678901234,10", Decimal("12345678901234.10")),
        ("size", "2", 2),
        ("note", "TRUE", "TRUE"),
        ("note", '["1,5"]', '["1,5"]'),
        ("tags", '["a", "b"]', ("a", "b")),
        ("tags", r'{a,"b, \"c\""}', ("a", 'b, "c"')),
        ("tags", "{}", ()),
        ("tags", '{"NULL",""}', ("NULL", "")),
        ("due", "2025-01-06 18:00:00.5+09", datetime(2025, 1, 6, 9, 0, 0, 500_000, UTC)),
        ("due", "0001-01-01 00:00:00+00", None),
        ("flags", "{t,f}", (True, False)),
        ("lines", '[{"sku": 7, "count": 2}]', (Line("7", 2),)),
        ("first", '{"sku": "a", "count": 2}', Line("a", 2)),
    ],
)
def test_a_cell_is_read_as_the_kind_of_its_field(name, cell, value):
    assert getattr(read(**{name: cell}), name) == value


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ({"user_id": "5.0"}, "an id that was saved as a number"),
        ({"user_id": "1e+05", "event_type": "Undeclared"}, "an id that was saved as a number"),
        ({"due": "45663,375"}, "a time that was saved as a number"),
        ({"occurred_at": "1.7e+09"}, "a time that was saved as a number"),
        ({"due": "06/01/2025"}, "must be a time such as"),
        ({"price": "1,234"}, "may mark decimals or thousands"),
        ({"count": "1.000", "separator": ";"}, "may mark decimals or thousands"),
        ({"gift": "maybe"}, "gift is wrong"),
        ({"tags": "a, b"}, "tags must be a list, .*; write it as JSON"),
        ({"tags": "{a,NULL}"}, "must be text, not null"),
        ({"tags": '{"a": 1}'}, "tags must be a list"),
        ({"count": None}, "count is missing; .* --set count=VALUE$"),
        ({"event_type": None}, "--set event_type=VALUE"),
        ({"event_id": None}, "add a column with an id for each row, or a reader"),
    ],
)
def test_a_cell_that_could_be_misread_is_rejected_with_the_cure(cells, reason):
    with pytest.raises(Invalid, match=reason):
        read(**cells)
