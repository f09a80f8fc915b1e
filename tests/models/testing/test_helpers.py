"""The helpers that users test their own projectors with."""

import json
from datetime import UTC, date, datetime
from itertools import count
from typing import Literal

import pytest

from models import Calendar, Delete, Event, Id, ItemRecalled, Live, Projector, Refused, Row
from models.learning.stats import DailyStats, stats
from models.testing import check_any_order, event, given, updates
from tests.events import recalled, simulated


class Paid(Event, frozen=True):
    user_id: Id
    amount: float
    code: Id | None = None


class Account(Row):
    table = "accounts"
    unique = (("code",),)

    user_id: str
    total: float = 0.0
    payments: int = 0
    code: str | None = None
    seen_at: datetime | None = None
    notes: dict = {}


def projector(body, **options):
    mine = Projector("mine", **options)

    @mine.on
    def fold(event: Paid, account: Account):
        return body(event, account)

    return mine


def add(event, account):
    account.total += event.amount
    account.code = event.code
    if account.total < 0:
        raise Refused("overdrawn")


def keep_last(event, account):
    account.total = event.amount
    return None if event.amount else Delete(account)


def paid(amount, user="ann", day=1, **fields):
    return event(Paid, datetime(2025, 1, day, tzinfo=UTC), user_id=user, amount=amount, **fields)


def listing(body):
    """The list comes first, and still has the row that the same call creates."""
    mine = Projector("mine")

    @mine.on
    def fold(event: Paid, accounts: list[Account], account: Account):
        return body(accounts)

    return mine


def failure(check, *arguments, **options):
    with pytest.raises(AssertionError) as failed:
        check(*arguments, **options)
    return [line.strip() for line in str(failed.value).splitlines()]


def test_events_can_be_dicts_text_or_objects_and_count_once_each():
    one = {"event_type": "Paid", "event_id": "1", "occurred_at": "2025-01-01T00:00:00Z", "user_id": 7, "amount": "1"}
    two = Paid("7", 2.0, event_id="2", occurred_at=datetime(2025, 1, 1, tzinfo=UTC))
    events = [one, json.dumps(one), two, two, json.dumps(one | {"event_id": "3", "amount": 4}).encode(), recalled()]
    assert given(projector(add), events).rows(Account) == [Account("7", 7.0)]


def test_an_event_type_can_have_fields_and_rules_of_its_own():
    class Rated(Event, frozen=True):
        user_id: Id
        kind: Literal["up", "down"]
        stars: dict[str, int] = {}

        def __post_init__(self):
            if len(self.stars) > 1:
                raise ValueError("stars has more than one entry")

    live = Live("now", state=list)

    @live.on
    def rated(event: Rated, state: list, now: datetime):
        return [event.user_id, event.kind, event.stars]

    assert updates(live, [event(Rated, user_id=7, kind="up", stars={"a": 1})]) == [["7", "up", {"a": 1}]]
    with pytest.raises(ValueError, match=r"kind is wrong: .*sideways"):
        updates(live, [event(Rated, user_id=7, kind="sideways")])
    with pytest.raises(ValueError, match="rejected: stars has more than one entry"):
        updates(live, [event(Rated, user_id="ann", kind="up", stars={"a": 1, "b": 2})])


def test_a_projector_s_own_type_can_have_the_name_of_a_learning_event():
    class ItemRecalled(Event, frozen=True):
        user_id: Id

    mine = Projector("mine")

    @mine.on
    def fold(event: ItemRecalled, account: Account):
        account.payments += 1

    assert given(mine, [event(ItemRecalled, user_id="ann")]).rows(Account)[0].payments == 1


def test_the_calendar_can_be_given():
    [row] = given(stats, [recalled(at="2024-03-01T18:00:00Z")], calendar=Calendar("Asia/Tokyo", 2)).rows(DailyStats)
    assert (row.date, row.hour_distribution) == (date(2024, 3, 2), {"3": 1})


def test_expect_names_each_difference_and_the_types_that_no_fold_took():
    projected = given(projector(add), [paid(1), paid(2, "bo"), event("Payed", user_id="cy")])
    assert failure(projected.expect, Account("ann", 5.0), Account("cy"), refused=["overdrawn"]) == [
        "mine did not end as expected:",
        "Account('ann').total: expected 5.0, found 1.0",
        f"expected no row, found {Account('bo', 2.0)}",
        f"expected {Account('cy')}, found no row",
        "refusals: expected ['overdrawn'], found []",
        "(it has no fold for Payed)",
    ]


def test_a_refused_event_leaves_no_trace_and_must_be_expected():
    projected = given(projector(add, inline=True), [paid(3), paid(-5), paid(-1, "bo"), paid(1)])
    projected.expect(Account("ann", 4.0), refused=["overdrawn", "over"])
    assert "found ['overdrawn', 'overdrawn']" in failure(projected.expect, Account("ann", 4.0))[1]


def test_a_unique_index_refuses_a_value_that_is_taken_but_never_null():
    events = [paid(1, code="x"), paid(1, "bo", code="x"), paid(1, "cy"), paid(1, "di")]
    rows = Account("ann", 1.0, code="x"), Account("cy", 1.0), Account("di", 1.0)
    given(projector(add, inline=True), events).expect(*rows, refused=["Key (code)=(x) already exists"])


def test_an_async_projector_is_told_that_it_cannot_refuse():
    with pytest.raises(Refused, match=r"would park user:ann at .*only a projector with inline=True can refuse"):
        given(projector(add), [paid(-1)])


@pytest.mark.parametrize("inline", [False, True])
def test_time_order_folds_a_late_event_in_its_place(inline):
    events = [paid(3, day=3), paid(0, day=2), paid(1, "bo", day=1), paid(0, "bo", day=2)]
    given(projector(keep_last, inline=inline), events).expect()
    given(projector(keep_last, inline=inline, time_order=True), events).expect(Account("ann", 3.0))


@pytest.mark.parametrize(
    ("column", "value", "advice"),
    [
        ("payments", 1.0, "Account.payments is a column of bigint NOT NULL, so it cannot hold 1.0"),
        ("payments", 2**63, "cannot hold 9223372036854775808"),
        ("payments", None, "cannot hold None"),
        ("total", float("inf"), "cannot hold inf"),
        ("code", 7, "cannot hold 7"),
        ("seen_at", datetime.fromisoformat("2025-01-01"), "Account.seen_at is a column of timestamptz"),
        ("notes", {9: 1}, "cannot hold {9: 1}"),
        ("user_id", "bo", "a fold changed the key"),
    ],
)
def test_a_row_that_would_not_come_back_from_the_database_fails(column, value, advice):
    with pytest.raises(TypeError, match=advice):
        given(projector(lambda _, account: setattr(account, column, value)), [paid(1)])


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: given(projector(add), [paid(1), paid("much")]), "event 2 would be rejected: amount must be a number"),
        (lambda: given(projector(add), [paid(1, event_id="e"), paid(2, event_id="e")]), "give it its own event_id"),
        (lambda: given(projector(add), paid(1)), "pass a list of events"),
        (lambda: given(projector(add), []).expect([Account("ann")]), "expect takes rows"),
        (lambda: given(projector(add), []).expect(Account("ann", 1.0), Account("ann")), "have the key"),
        (lambda: given(projector(add), []).rows(DailyStats), "no fold of mine takes a DailyStats"),
        (lambda: given(projector(lambda _, account: account), [paid(1)]), "must return None, or Delete"),
        (lambda: given(projector(lambda _, row: Delete(row) and None), [paid(1)]), r"write `return Delete\(row\)`"),
        (lambda: given(listing(lambda rows: Delete(rows) and Delete([])), [paid(1)]), "did not return it"),
        (lambda: given(listing(lambda rows: rows.clear()), [paid(1)]), r"write `return Delete\(rows\)`"),
        (lambda: given(listing(lambda rows: Delete([Account("ann")])), [paid(1)]), "rows that it was handed"),
        (lambda: given(projector(add), [paid(1, user=None)]), "user_id is missing"),
        (lambda: given(Projector("bare"), []), "put @bare.on above each"),
        (lambda: given(Live("now", state=list), []), "test it with updates"),
        (lambda: check_any_order(projector(add), [paid(1), recalled()]), "needs two or more events that mine handles"),
    ],
)
def test_a_mistake_in_a_test_says_what_to_change(mistake, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        mistake()


def test_the_order_check_cuts_many_events_down_to_the_two_that_matter():
    events = [paid(1, f"user{number % 9}") for number in range(80)]
    events[40] = paid(2, "user4")
    heading, one, two, *rest = failure(check_any_order, projector(keep_last), events)
    assert heading == "the rows of mine depend on the order in which these 2 events arrive:"
    amounts = [json.loads(line[3:])["amount"] for line in (one, two)]
    assert sorted(amounts) == [1, 2]
    assert rest == [
        f"Account('user4').total: order 1-2 gives {amounts[1]}.0, order 2-1 gives {amounts[0]}.0",
        "Keep the latest value with its event.stamp, use sums, minima and maxima, or declare time_order=True.",
    ]
    assert failure(check_any_order, projector(keep_last), events) == [heading, one, two, *rest]
    check_any_order(projector(keep_last, time_order=True), events, shuffles=10)


def test_the_order_check_finds_a_case_that_takes_three_events():
    lines = failure(check_any_order, projector(add), [paid(0.1), paid(9, "bo"), paid(0.2), paid(0.3)])
    assert "these 3 events" in lines[0]
    assert "Sum whole numbers" in lines[-1]


def test_the_order_check_reports_a_fold_that_raises_in_one_order():
    lines = failure(check_any_order, projector(add), [paid(5), paid(-3)])
    assert lines[3:5] == ["order 1-2 works", "order 2-1 raises Refused('overdrawn')"]


def test_the_order_check_says_that_uniqueness_goes_by_arrival():
    lines = failure(check_any_order, projector(add, inline=True), [paid(1, code="x"), paid(1, "bo", code="x")])
    assert lines[-1].startswith("Uniqueness rules and refusals depend on arrival order")


def test_the_order_check_notices_a_fold_that_is_not_pure():
    calls = count()
    impure = projector(lambda _, account: setattr(account, "payments", next(calls)))
    assert failure(check_any_order, impure, [paid(1), paid(2)])[:2] == [
        "mine ends differently in the same order:",
        "Account('ann').payments: first 1, then 3",
    ]


def test_the_order_check_passes_a_fold_that_commutes():
    check_any_order(stats, simulated(users=2, days=3), shuffles=10)


def test_a_live_projector_gives_the_updates_that_subscribers_would_get():
    live = Live("now", state=list)

    @live.on
    def anything(event: Event, seen: list, now: datetime):
        seen.append(event.event_id)

    @live.on
    def recall(event: ItemRecalled, seen: list, now: datetime):
        return {"seen": seen, "at": now}

    events = [event("Other", event_id="a"), *[recalled(event_id="b")] * 2, event("Other", event_id="c")]
    assert updates(live, events) == [{"seen": ["a", "b"], "at": "2024-03-01T09:00:00Z"}]
