"""Declaring derived tables, and testing them with no server."""

import random
from collections.abc import Iterator
from datetime import date
from enum import Enum
from itertools import count

import pytest

from models import Calendar, DailyStats, ItemMapping, ItemProgress, Message, Notify, Rollup, Row, UserStreak, derived
from models.errors import BadDeclaration
from models.learning.progress import progress
from models.testing import check_any_order, given, messages
from tasks.db.errors import Problem
from tasks.runtime.registry import Registry
from tests.events import created, recalled, voided


def row_class(name, fields="user_id: str; item_id: str; note: str = ''", **more):
    body = "; ".join([f"table = {name!r}", fields, *(f"{option} = {value!r}" for option, value in more.items())])
    exec(
        f"class {name.title()}(Row): {body}", found := {"Row": Row, "date": date, "Kind": Enum("Kind", {"CAT": "cat"})}
    )
    return found[name.title()]


def function(taken, gives, body=lambda *_: None):
    names = [f"p{number}" for number in range(len(taken))]
    exec(f"def make({', '.join(names)}): return body({', '.join(names)})", found := {"body": body})
    found["make"].__annotations__ = dict(zip(names, taken, strict=True)) | {"return": gives}
    return found["make"]


Note = row_class("note")


@pytest.mark.parametrize(
    ("taken", "gives", "words"),
    [
        ([], Note, "must take its source row"),
        ([ItemProgress | None], Note, "must take its source row"),
        ([ItemProgress, str], Note, "must take its source row"),
        ([ItemProgress], Iterator[str], "annotate what it gives"),
        ([ItemProgress], row_class("total", "user_id: str; n: int = 0"), r"\(user_id, item_id\).*put a Rollup on top"),
        ([DailyStats], row_class("day", "user_id: str; date: str"), "the same types"),
        ([UserStreak, ItemMapping], Note, "UserStreak has no column item_id of text"),
        ([ItemProgress, row_class("pet", "user_id: str; item_id: Kind")], Note, "no column item_id of Kind"),
        ([ItemProgress], row_class("rare", unique=(("note",),)), "cannot have `unique`"),
        ([UserStreak], ItemProgress, "is written by progress"),
    ],
)
def test_a_wrong_declaration_says_what_to_do(taken, gives, words):
    with pytest.raises(BadDeclaration, match=f"^make: .*{words}"):
        derived(function(taken, gives))


def test_a_circle_is_refused_at_load():
    one, other = row_class("one"), row_class("other")
    declared = [derived(function([ItemProgress, other | None], one)), derived(function([one], other))]
    with pytest.raises(Problem, match=r"in a circle: (one -> other -> one|other -> one -> other)"):
        Registry([progress, *declared])
    itself = derived(function([one], one))
    with pytest.raises(Problem, match="in a circle: one -> one"):
        Registry([itself])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda row: Note("bo", row.item_id), "must have its source's user_id, item_id"),
        (lambda row: [Note("ann", "cat", "a"), Note("ann", "cat", "b")], "two different rows with one key"),
        (lambda row: row, "gave a ItemProgress, not a Note"),
        (lambda _: (Note("ann", "cat") for _ in count()), "over 10,000 rows"),
        (lambda _: Note("ann", "cat", None), "cannot hold None"),
        (lambda _: Note("ann", "cat", str(random.random())), "must not use the clock"),
    ],
)
def test_the_helpers_fail_where_the_service_would(body, words):
    with pytest.raises((AssertionError, TypeError, ValueError), match=words):
        check_any_order(derived(function([ItemProgress], Note, body)), [recalled(), recalled()])


def test_a_lookup_without_none_is_required_and_the_function_cannot_change_it_for_others():
    def noted(row, item, calendar):
        item.tags.append(row.user_id)
        return Note(row.user_id, row.item_id, f"{item.tags} {calendar.day_starts_at}")

    notes = derived(function([ItemProgress, ItemMapping, Calendar], Note | None, noted))
    events = [recalled(), recalled("bo"), recalled("bo", "dog"), created()]
    given(notes, events).expect(Note("ann", "cat", "['ann'] 0"), Note("bo", "cat", "['bo'] 0"))


def test_messages_follow_a_chain_and_history_sends_none():
    notes = derived(function([ItemProgress], Note, lambda row: Note(row.user_id, row.item_id)))
    per_item = Rollup("notes_per_item", notes, by=["item_id"])
    notify = Notify("popular", per_item, lambda row: Message(f"{row.item_id} {row.count}"), print)
    news = [second := recalled("bo"), voided(second, "2024-03-01T09:00:00Z"), recalled("cy"), recalled("di", "dog")]
    assert [one.name for one in messages(notify, news, history=[recalled()])] == ["cat 2", "dog 1"]
