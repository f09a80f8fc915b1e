"""What an engineer's folds may do, and how they may go wrong, without the rows depending on batching."""

import sys
import uuid
from textwrap import dedent

import pytest

from models.testing import given
from tasks.db.errors import Problem
from tests.events import event, recalled

OPENING = """
from datetime import datetime
from models import *

class Said(Event, frozen=True):
    user_id: Id
    word: str = ""
    words: list[str] = []

    def __post_init__(self):
        assert self.word != "unspeakable"
"""
NAMES = """
names, rules = Projector("names", inline=True, time_order=TIME_ORDER), Projector("rules", inline=True)

class Name(Row):
    table, unique = "names", (("name",),)
    user_id: str
    name: str = ""

class Seen(Row):
    table = "seen"
    user_id: str

@names.on
def claimed(event: Said, row: Name):
    row.name = event.word

@rules.on
def checked(event: Said, row: Seen):
    if event.words:
        raise Refused("too many words")
"""
DECK = """
deck = Projector(OPTIONS)

class Deck(Row):
    table = "decks"
    user_id: str
    cards: list[str] = []
    last_timestamp: datetime | None = None

@deck.on
def said(event: Said, row: Deck):
    if event.word == "bad":
        raise ValueError("bad")
    row.cards, row.last_timestamp = event.words or row.cards, event.occurred_at
    row.cards += event.word.split()
"""


def load(site, source, **blanks):
    for blank, text in blanks.items():
        source = source.replace(blank, str(text))
    module = site.folder / f"own_{uuid.uuid4().hex}.py"
    module.write_text(OPENING + dedent(source))
    site.load(module)
    site.take_over()
    return sys.modules[module.stem]


def said(user, word="", **fields):
    return event("Said", user_id=user, word=word, **fields)


@pytest.mark.parametrize("time_order", [False, True])
@pytest.mark.parametrize("size", [1, 100])
def test_refusals_are_the_same_in_one_batch_as_one_by_one(site, time_order, size):
    load(site, NAMES, TIME_ORDER=time_order)
    site.append([said("old", "o", at="2020-01-01T00:00:00Z")])
    slip = said("cy", "y", words=["a"])
    events = [said("kid", "x", words=["a"]), said("bo", "x"), said("old", "x"), slip, slip, slip | {"words": []}]
    receipts = [site.append(events[start : start + size]) for start in range(0, len(events), size)]
    reasons = [rejection.reason.split()[0] for receipt in receipts for rejection in receipt.rejections]
    assert reasons == ["rules", "names", "rules", "rules"]
    assert dict(site.sql("SELECT * FROM names")) == {"old": "o", "bo": "x", "cy": "y"}
    assert site.value("SELECT count(*) FROM projection_engine.journal") == 3
    assert site.json("verify", "names", "rules")["differing"] == 0


def test_a_value_that_a_fold_of_all_rows_takes_in_passing_is_checked_in_any_batch(site):
    source = """
    names = Projector("names", inline=True)

    class Name(Row):
        table, unique = "names", (("name",),)
        user_id: str
        name: str | None = None

    @names.on
    def joined(event: ItemRecalled, row: Name): ...

    @names.on
    def claimed(event: Said, rows: list[Name]):
        rows[0].name = event.word
    """
    load(site, source)
    site.append([recalled("ann"), recalled("bo"), said("bo", "x")])
    assert len(site.append([said("ann", "x"), said("ann", "y")]).rejections) == 1


@pytest.mark.parametrize(
    ("part", "calls"),
    [
        ("", "bd"),
        ("word_of = staticmethod(lambda event, calendar: event.word.lower())", "bcd"),
        ("word_of = staticmethod(lambda event, calendar: [event.word.lower()])", "abcd"),
    ],
    ids=["a field", "derived", "a list"],
)
def test_the_part_of_a_late_event_is_found_as_its_row_s_key_is(site, part, calls):
    source = """
    words, calls = Projector("words", time_order="word"), []

    class Word(Row):
        table = "words"
        user_id: str
        word: str
        event_ids: str = ""
        PART

    @words.on
    def said(event: Said, row: Word):
        calls.append(event.event_id)
        row.event_ids += event.event_id
    """
    module = load(site, source, PART=part)
    for batch in ({"a": "dog", "c": "CAT", "d": "cat"}, {"b": "cat"}):
        module.calls.clear()
        site.append(said("ann", word, event_id=name) for name, word in batch.items())
        site.project()
    assert "".join(module.calls) == calls
    site.cli("verify", "words")


def test_two_loaded_projectors_cannot_take_one_row(site):
    source = """
    class Word(Row):
        table = "words"
        user_id: str

    def said(event: Said, row: Word): ...

    def declare(name):
        (projector := Projector(name)).on(said)
        return projector

    first, second = map(declare, ["first", "second"])
    """
    with pytest.raises(Problem, match=r"Word is written by first, so no fold of second can take it; .* @derived"):
        load(site, source)


def test_a_delete_that_is_not_returned_parks_its_key_and_no_other(site):
    load(site, DECK.replace('raise ValueError("bad")', "Delete(row)"), OPTIONS="'deck', lanes=1")
    site.append([said("ann", "bad"), said("bo", "good")])
    site.project()
    [letter] = site.json("dlq", "list", "--state", "all")
    assert "said made a Delete and did not return it" in letter["error"]
    assert site.sql("SELECT user_id FROM decks") == [("bo",)]


def test_whatever_an_event_type_raises_rejects_that_message_alone(site):
    load(site, "")
    receipt = site.append([said("ann"), said("ann", "unspeakable"), said("ann")])
    assert (receipt.accepted, [one.reason for one in receipt.rejections]) == (2, ["Said raised AssertionError()"])


def test_a_list_shared_with_an_event_is_not_changed_twice_by_another_user_s_failure(site):
    load(site, DECK, OPTIONS="'deck', lanes=1")
    site.append([said("ann", words=["one"]), said("ann", "two"), said("bo", "bad")])
    site.project()
    assert site.value("SELECT cards FROM decks") == ["one", "two"]
    assert "last_timestamp" in site.cli("history", "ann").output


def test_a_renamed_projector_is_refused_until_its_table_is_empty(site):
    load(site, DECK, OPTIONS="'deck'")
    site.append([said("ann", "one")])
    site.project()
    with pytest.raises(Problem, match="decks has rows that cards did not write"):
        load(site, DECK, OPTIONS="'cards'")
    site.sql("TRUNCATE decks")
    load(site, DECK, OPTIONS="'cards'")
    site.project()
    assert site.value("SELECT cards FROM decks") == ["one"]


def test_a_projector_becomes_inline_whatever_lanes_an_operator_gave_it(site):
    load(site, DECK, OPTIONS="'deck', lanes=1")
    site.cli("lanes", "deck", 4)
    load(site, DECK, OPTIONS="'deck', inline=True")
    site.append([said("ann", "one")])
    assert site.value("SELECT cards FROM decks") == ["one"]


def test_a_cell_that_cannot_be_read_parks_only_its_user(site):
    load(site, DECK, OPTIONS="'deck', lanes=1, retry=RetryPolicy(0)")
    site.append([said("ann", "one")])
    site.project()
    site.sql("UPDATE decks SET last_timestamp = '12025-01-01'")
    site.append([said("ann", "two"), said("bo", "three")])
    site.project()
    assert dict(site.sql("SELECT user_id, cards FROM decks")) == {"ann": ["one"], "bo": ["three"]}
    assert "decks: a stored value cannot be read" in site.cli("verify", "deck", status=1).output


def test_the_past_is_shown_without_a_projector_whose_fold_now_raises(site):
    load(site, DECK, OPTIONS="'deck'")
    site.append([recalled("ann"), said("ann", "worse")])
    site.project()
    load(site, DECK.replace('== "bad"', '== "worse"'), OPTIONS="'deck'")
    shown = site.cli("show", "ann", "--at", 2)
    assert "the rows of deck are left out: its fold raises ValueError('bad')" in shown.stderr
    assert "deck: its fold raises" in site.cli("history", "ann").output


def test_verify_says_when_a_fold_gives_a_value_of_the_wrong_type(site):
    load(site, DECK.replace("+= event.word.split()", "= (event.word,)"), OPTIONS="'deck'")
    site.append([said("ann", "one")])
    site.project()
    assert "('one',), which a column of text[] NOT NULL cannot give back" in site.cli("verify", status=1).output
    assert "nothing of the user 'typo'" in site.cli("verify", "--user", "typo").stderr


def test_the_test_helpers_notice_a_fold_that_reads_a_stored_time_s_offset(site):
    reading = "row.cards = [*row.cards, str(row.last_timestamp and row.last_timestamp.hour)]\n    if event.word"
    local = 'event.occurred_at.astimezone(__import__("zoneinfo").ZoneInfo("Asia/Tokyo"))'
    module = load(site, DECK.replace("if event.word", reading).replace("event.occurred_at", local), OPTIONS="'deck'")
    with pytest.raises(AssertionError, match="the rows of deck depend on batching"):
        given(module.deck, [said("ann", at="2025-01-02T01:00:00+09:00"), said("ann")])
