"""Declaring groups and shared tables."""

from typing import Annotated

import pytest

from models import Event, Group, Id, ItemMapping, Personal, Projector, Rollup, Row, Shared, derived
from models.errors import BadDeclaration
from models.learning import CATALOG
from tasks.db.errors import Problem
from tasks.runtime.registry import Registry


class Seated(Event, frozen=True):
    user_id: Id


class Wished(Event, frozen=True):
    from_devices = True
    user_id: Id


class Chatted(Event, frozen=True):
    from_devices = True
    user_id: Id


class Wish(Row):
    table = "wishes"
    user_id: str
    class_id: str = ""


class Seat(Row):
    table = "seats"
    user_id: str
    class_id: str = ""
    class_ids: list[str] = []
    email: Annotated[str, Personal] = ""


class Plain(Row):
    table = "plain_seats"
    user_id: str
    class_id: str = ""


class Chat(Row):
    table = "chats"
    user_id: str


class Granted(Row):
    table = "granted"
    user_id: str
    class_id: str = ""


class Ranked(Row):
    table = "ranked"
    user_id: str
    class_id: str = ""


seating = Projector("seating")
sizes = Rollup("sizes", Plain, by=["class_id"])
wished_seats = Rollup("wished_seats", Wish, by=["user_id", "class_id"])


@seating.on
def wished(event: Wished, wish: Wish): ...
@seating.on
def seated(event: Seated, seat: Seat, wish: Wish | None): ...
@seating.on
def plainly(event: Seated, seat: Plain): ...
@seating.on
def chatted(event: Chatted, chat: Chat): ...
@derived
def granted(seat: Plain, wish: Wish) -> Granted: ...
@derived
def ranked(seat: Plain, size: sizes.Row) -> Ranked: ...


def load(*more):
    return Registry([CATALOG, seating, sizes, wished_seats, granted, ranked, *more])


@pytest.mark.parametrize("members", [Wish, Seat, Granted, wished_seats])
def test_a_type_that_decides_membership_is_closed_to_devices_unless_it_is_trusted(members):
    with pytest.raises(Problem, match=r"Wished has `from_devices = True` .* trusts=\[Wished\]"):
        load(Group("class", members, by="class_id", trusts=[Chatted]))
    assert list(load(Group("class", members, by="class_id", trusts=[Wished])).groups) == ["class"]


def test_the_projectors_other_tables_may_come_from_devices():
    assert load(Group("class", Plain, by="class_id")).groups["class"].by == "class_id"


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: [Group("a:b", Plain, by="class_id")], "cannot be a name"),
        (lambda: [Group("class", ItemMapping, by="title")], "needs a column `user_id: str`"),
        *((lambda by=by: [Group("class", Seat, by=by)], "by must name") for by in ("x", "class_ids", "email", ["x"])),
        (lambda: [Group("class", Plain, by="class_id", tables="seats")], "tables must be a list"),
        (lambda: [Group("class", Plain, by="class_id", tables=[7])], "give each table as its row class"),
        (lambda: [Group("class", Plain, by="class_id", tables=["typo"])], "names typo, but no loaded module"),
        (lambda: [Group("class", Plain, by="class_id", tables=[ItemMapping])], "or declare it as shared"),
        (lambda: [Group("class", Plain, by="class_id", personal=["mail"])], "no such column is Personal"),
        (lambda: [Group("class", Ranked, by="class_id")], "depend on sizes, whose rows span"),
        (lambda: [Group("class", Plain, by="class_id") for _ in "12"], "two groups are named class"),
        (lambda: [Shared(Seat)], "seats is shared, but would show every user personal columns"),
        (lambda: [Shared("typo")], "names typo, but no loaded module"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(declare, cause):
    with pytest.raises((BadDeclaration, Problem), match=cause):
        load(*declare())


def test_the_catalog_is_shared_only_if_that_is_declared():
    assert (load().shared, load(Shared(ItemMapping, sizes)).shared) == ({}, {"item_mapping": set(), "sizes": set()})
