"""A newcomer's mistakes, each met at import by an error that says what to change."""

import re
from contextlib import nullcontext
from textwrap import dedent

import pytest

from models.errors import BadDeclaration

GOOD = dedent("""
    from datetime import date, datetime
    from models import *

    mine = Projector("mine")

    class Liked(Event, frozen=True):
        user_id: Id
        item_id: Id

    class Likes(Row):
        table = "likes"
        indexes = (("count",),)
        user_id: str
        item_id: str
        count: int = 0

    @mine.on
    def liked(event: Liked, row: Likes) -> None:
        row.count += 1
""")
DAY = "item_id: str\n    day: date\n    def day_of(self, event, calendar): ..."
MISTAKES = [
    ('"mine"', '"My-Projector"', "use up to 48 lower-case letters, digits and _"),
    ('"mine"', '"mine", lanes=0', "lanes must be a whole number above 0, not 0"),
    ('"mine"', '"mine", lanes=2000', "lanes can be 1024 at most"),
    ('"mine"', '"mine", version="2"', "version must be a whole number above 0, not '2'"),
    ('"mine"', '"mine", batch_size=1e3', "batch_size must be a whole number"),
    ('"mine"', '"mine", poll_interval=float("nan")', "poll_interval must be seconds above 0"),
    ('"mine"', '"mine", time_limit=None', "time_limit must be seconds above 0"),
    ('"mine"', '"mine", retry=3', "write retry=RetryPolicy(retries=3)"),
    ('"mine"', '"mine", retry=RetryPolicy(first_delay=60)', "first_delay <= last_delay"),
    ('"mine"', '"mine", views="SELECT 1"', 'write views={"name": "SELECT ..."}'),
    ('"mine"', '"mine", views={"Top 10": "SELECT 1"}', "'Top 10' cannot be a name"),
    ("@mine.on", "@mine.on(Liked)", "`on` takes no arguments; annotate the fold's first parameter with Liked"),
    ("def liked", "async def liked", "liked must be a plain function"),
    ("row.count += 1", "yield row", "liked must be a plain function"),
    ("event: Liked", "event", "annotate its first parameter with the event types it handles"),
    ("event: Liked", 'event: "Loved"', "name 'Loved' is not defined; define or import it above the fold"),
    ("event: Liked", "event: Event", "only a live projector can take any Event"),
    ("event: Liked", "event: VocabularyItemCreated", "start the row's key with item_id and combine the rows in a view"),
    ("event: Liked", "event: Liked | LearningSessionStarted", "give Likes a static item_id_of(event, calendar)"),
    ("event: Liked", "event: VocabularyItemCreated", "To look it up, declare a derived table with @derived"),
    ("row: Likes", "row: Likes, item: ItemMapping | None", "by catalog, so no fold of mine can take it; to look it up"),
    ("row: Likes", "row: Likes, total: Rollup('total', ItemProgress).Row", "written by total, so no fold of mine"),
    ("row: Likes", "row: Likes, own: ItemProgress", "write a subclass with another `table`"),
    ("row: Likes", "rows: list[ItemProgress]", "from it, declare a derived table with @derived"),
    ("row: Likes", "rows: list[Likes | None]", "or as `list[TheRow]`"),
    ("row: Likes", "rows: list[Likes] | None", "or as `list[TheRow]`"),
    ('"mine"', '"mine", time_order=["item_id"]', 'time_order can be True, or one field, such as "item_id"'),
    ('"mine"', '"mine", time_order="count"', "the key of Likes needs count after user_id"),
    ('"mine"', '"mine", time_order="user_id"', "or declare time_order=True"),
    ("row: Likes", "row", "annotate each row with its subclass of Row"),
    ("row: Likes", "calendar: Calendar, row: Likes", "an event, then rows, then optionally a Calendar"),
    ("user_id: Id", "user_id: int", "declare it as `user_id: Id`"),
    ("user_id: Id", "user_id: str", "declare it as `user_id: Id`"),
    ("Likes(Row)", "Likes(Row, kw_only=True)", "cannot be frozen or kw_only; put the key's fields first"),
    ("Likes(Row)", "Likes(Row, frozen=True)", "cannot be frozen or kw_only"),
    ('table = "likes"', "", 'Likes needs `table = "name"`'),
    ("user_id: str", "", "Liked is ordered by user_id, so it cannot write Likes"),
    ("user_id: str", "week: date", "Likes must start with `user_id: str`"),
    ("item_id: str", "item_id: str | None", "the fields without a default are its key"),
    ("item_id: str", DAY, "Likes.day_of must be a static method that takes (event, calendar)"),
    ("count: int = 0", "count: int", "give count a default if it is not part of the key"),
    ("count: int = 0", "count: __import__('typing').Literal['a', 1] = 1", "Likes.count cannot be a column"),
    ("count: int = 0", "count: Money = 0.5", "Likes.count cannot hold its default, 0.5"),
    ("count: int = 0", "count: set[str] = set()", "Likes.count cannot be a column; use str, int"),
    ("count: int = 0", "count: int = None", "add `| None` to its type"),
    ("count: int = 0", "count: int = 0.5", "cannot hold its default, 0.5; change its type or its default"),
    ("count: int = 0", "count: datetime = datetime.min", "Likes.count cannot hold its default"),
    ('(("count",),)', '("count",)', 'write (("a", "b"), ("c",))'),
    ('(("count",),)', '(("cuont",),)', "('cuont',) is no tuple of its fields"),
    ('indexes = (("count",),)', 'bookkeeping_columns = "count"', "bookkeeping_columns must be a tuple of its fields"),
    ('Projector("mine")', 'Live("mine", state=list)', "liked must take an event, the state and the time"),
    ('Projector("mine")', 'Live("mine", state=[])', "state must be a function that makes the state"),
]


def declare(source):
    names = {}
    exec(source, names)
    return names["mine"]


def test_a_declaration_gives_its_events_and_tables():
    mine = declare(GOOD)
    assert mine.event_types == ["Liked"]
    assert [(table.name, table.key) for table in mine.tables] == [("likes", ("user_id", "item_id"))]


def test_an_inline_projector_has_one_lane_whatever_it_had():
    assert declare(GOOD.replace('"mine"', '"mine", lanes=8, inline=True')).lanes == 1


@pytest.mark.parametrize(("right", "wrong", "advice"), MISTAKES)
def test_a_mistake_is_told_what_to_change(right, wrong, advice):
    with pytest.raises(BadDeclaration, match=re.escape(advice)):
        declare(GOOD.replace(right, wrong))


OTHER = """
class Other(Row):
    table = "others"
    user_id: str
    FIELDS

@mine.on
def other(event: Liked, row: ROW): ...
"""


@pytest.mark.parametrize(
    ("fields", "row", "advice"),
    [
        ("", "Other", "the key of Other needs item_id after user_id; give that row a projector of its own"),
        ("item_id: str; item_id_of = lambda event, calendar: 'a'", "Other", "find item_id in different ways"),
        ("", "list[Likes]", "Liked can take single rows or lists of all rows, but not both"),
    ],
)
def test_a_fold_that_could_reach_from_one_part_into_another_is_refused(fields, row, advice):
    source = GOOD + OTHER.replace("FIELDS", fields).replace("ROW", row)
    declare(source.replace('"mine"', '"mine", time_order=True'))
    with pytest.raises(BadDeclaration, match=re.escape(advice)):
        declare(source.replace('"mine"', '"mine", time_order="item_id"'))


@pytest.mark.parametrize(
    ("sent", "kept", "fits"),
    [
        *((sent, "str", False) for sent in ("UUID", "Enum('Side', {'A': 'a'})", "Count")),
        *(("Money", "float", False), ("Id", "UUID", False)),
        *((sent, "str", True) for sent in ("StrEnum('Side', 'a')", "Literal['a'] | None", "object")),
        *(("Count", "Money", True), ("Id", "Literal['a']", True)),
    ],
)
def test_a_part_of_the_key_needs_the_type_that_the_event_gives_it(sent, kept, fits):
    source = "from enum import *\nfrom typing import Literal\nfrom uuid import UUID\n" + GOOD
    with nullcontext() if fits else pytest.raises(BadDeclaration, match="give them one type, or give Likes a static"):
        declare(source.replace("item_id: Id", f"item_id: {sent}").replace("item_id: str", f"item_id: {kept}"))


def test_only_another_version_of_a_projector_may_take_its_rows():
    second = GOOD + "second = Projector(NAME, version=2)\nsecond.on(liked)"
    declare(second.replace("NAME", '"mine"'))
    with pytest.raises(BadDeclaration, match="Likes is written by mine, so no fold of yours can take it"):
        declare(second.replace("NAME", '"yours"'))


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ('Rollup("r", "likes")', "must be a subclass of Row"),
        ('Rollup("r", ItemProgress, by="item_id")', "write a list of columns"),
        ('Rollup("r", ItemProgress, by=["item"])', "ItemProgress has no column item"),
        ('Rollup("r", ItemMapping, by=["tags"])', "tags is not a single value"),
        ('Rollup("r", ItemProgress, where="total_reviews")', "a condition must be true or false"),
        ('Rollup("r", ItemProgress, where="total_reviews = 0")', "is not a Python expression"),
        ('Rollup("r", ItemProgress, sums={"s": "stability"})', "only whole numbers"),
        ('Rollup("r", ItemProgress, sums={"count": "1"})', "two of its columns have one name"),
        ('Rollup("r", ItemProgress, indexes=["count"])', "is no list of its columns"),
        ('Mirror("m", ItemMapping, print, batch_size=0)', "batch_size must be a whole number above 0"),
        ('Mirror("m", ItemMapping, lambda changes: (yield))', "must not yield"),
        ('Notify("n", UserStreak, lambda: [], print)', "messages must take a row"),
        ('Notify("n", UserStreak, lambda row: [], "https://example.com")', "send must be a plain function"),
        ('Webhook(None, "secret")', "url must be text, or a Setting"),
        ('CeleryTask("app.greet", "mail")', 'name the broker of the app that runs the task, as in broker=Setting("'),
        ('CeleryTask("app.greet", broker="redis://", transport_options="a")', "transport_options must be a dict"),
    ],
)
def test_a_mistake_in_a_rollup_or_reaction_is_told_what_to_change(source, advice):
    with pytest.raises(BadDeclaration, match=re.escape(advice)):
        declare(GOOD + source)
