import json
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from urllib.parse import quote

import pytest

from models.events.masking import masked

WAYS = [
    str,
    str.upper,
    repr,
    ascii,
    json.dumps,
    quote,
    lambda text: repr(text.encode()),
    lambda text: ascii(repr(text)),
]


@pytest.mark.parametrize("value", ["ann@example.com", "Zoë", "山田", 'O\'Neil\n"Jo" 😀', "C:\\new\\é 50%25", "7"])
def test_a_value_is_found_however_it_is_escaped(value):
    for write in (way for way in WAYS if way is not quote or "\\" not in value):
        found = masked(f"cannot use {write(value)} here", [value])
        assert re.sub(r"""b'|['"\\]""", "", found) == "cannot use (personal) here", write(value)


@dataclass
class Address:
    street: str
    floors: dict[str, int]


class Diet(Enum):
    HALAL = "h1"


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ('not "the quick brown fo...', "the quick brown fox", 'not "(personal)...'),
        ("row (1, annab...)", "annabel@example.com", "row (1, (personal)...)"),
        ("it is cut at annab", "annabel@example.com", "it is cut at (personal)"),
        ("invalid literal: '55-0'", "+1-555-0100", "invalid literal: '(personal)'"),
        ("no mailbox ann at this host", "Ann@example.com", "no mailbox (personal) at this host"),
        ("Smith is taken", "Jo Smith", "(personal) is taken"),
        ("Elm 4 {'top': 19}", Address("Elm 4", {"top": 19}), "(personal) {'(personal)': (personal)}"),
        ("datetime.date(2015, 3, 9) 2015-03-09", date(2015, 3, 9), "datetime.date((personal)) (personal)"),
        ("at 2015-03-09T01:02:00Z", datetime(2015, 3, 9, 1, 2, tzinfo=UTC), "at (personal)"),
        ("1234.5, 1234.50 or 1,234.50", Decimal("1234.50"), "(personal), (personal) or (personal)"),
        ("<Diet.HALAL: 'h1'>", Diet.HALAL, "<Diet.(personal): '(personal)'>"),
    ],
)
def test_parts_and_other_kinds_of_value_are_found(text, value, expected):
    assert masked(text, [value]) == expected


def test_a_long_text_is_searched_too():
    before = " ".join(map(str, range(300)))
    assert masked(f"{before} quick brown fox!", ["the quick brown fox jumps"]) == f"{before}(personal)!"


def test_the_rest_of_the_text_stays():
    text = "the wallet has not enough funds: 120 of 'EUR'\\n (personal)"
    assert masked(text, [None, "", " ", 12, "all", "it has the look of a sentence", "personal", []]) == text
