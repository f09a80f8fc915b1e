"""Folds that take all of a key's rows, and time order within a part of the key."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from models.testing import given
from tests import deck
from tests.deck import cards, deliver, expected
from tests.events import amended, event, merged, recalled, voided


def at(minute):
    return (datetime(2024, 3, 1, tzinfo=UTC) + timedelta(minutes=minute)).isoformat()


def review(minute, item, user="ann", **fields):
    return recalled(user, item, at=at(minute), **fields)


def of_deck(event_type, minute, user="ann"):
    return event(event_type, at(minute), user_id=user)


def ids(*events):
    return [one["event_id"] for one in events]


def in_time_order(events):
    return sorted(events, key=lambda one: (one["occurred_at"], one["event_id"]))


def test_a_fold_deletes_more_rows_than_an_event_may_name(site):
    deck.deploy(site)
    deliver(site, kept := review(0, "cat", "bo"), *(review(0, f"card {number}") for number in range(1205)))
    deliver(site, review(1, "new"), of_deck("Reset", 2), last := review(3, "card 7"))
    assert cards(site) == expected([kept, last])


@pytest.mark.parametrize("time_order", [False, "item_id"])
@pytest.mark.parametrize("inline", [False, True])
def test_any_batches_give_the_rows_of_folding_one_by_one(site, time_order, inline):
    dice, items = random.Random(1), ["a", "B", "é", 'q"', "猫", 7]
    events = [
        of_deck(dice.choice(["Reset", "Trimmed"]), minute, user)
        if dice.random() < 0.12
        else review(minute, dice.choice(items), user, quality=dice.randrange(6))
        for minute, user in ((number + dice.randrange(25), dice.choice(["ann", "bo"])) for number in range(100))
    ]
    deck.deploy(site, time_order=time_order, inline=inline, lanes=1)
    sent = 0
    while sent < len(events):
        deliver(site, *events[sent : (sent := sent + dice.choice([1, 1, 4, 9]))])
        assert cards(site) == expected(in_time_order(events[:sent]) if time_order else events[:sent])
    folded = given(site.service.registry.projector("deck"), events).rows(deck.Card)
    assert {(row.user_id, row.item_id): row.event_ids for row in folded} == cards(site)
    site.cli("verify", "deck")


@pytest.mark.parametrize("inline", [False, True])
def test_a_late_event_folds_no_more_than_its_own_card(site, inline):
    deck.deploy(site, time_order="item_id", inline=inline)
    deliver(site, *(sent := [review(10 * number, f"card {number % 20}") for number in range(60)]))
    own = [one for one in sent if one["item_id"] == "card 3"]

    def folds(*events):
        sent.extend(events)
        called = deliver(site, *events)
        assert cards(site) == expected(in_time_order(sent))
        return called

    assert folds(new := review(577, "new")) == ids(new)
    assert folds(latest := review(577, "card 3")) == ids(latest)
    assert folds(older := review(35, "card 3")) == ids(own[0], older, *own[1:], latest)
    assert folds(reset := of_deck("Reset", 600), after := review(700, "card 3")) == ids(reset, after)
    assert folds(before := review(578, "new")) == ids(new, before, reset)
    assert folds(trim := of_deck("Trimmed", 710), last := review(800, "card 4")) == ids(trim, last)
    assert folds(since := review(720, "card 3")) == ids(since)
    assert set(folds(review(705, "card 1"))) == set(ids(*sent)), "the fold of Trimmed needs every card"
    assert set(folds(of_deck("Reset", 703))) == set(ids(*sent))


def test_a_card_is_refolded_as_corrected_merged_and_archived(site):
    deck.deploy(site, time_order="item_id")
    wrong, misnamed, reset = review(1, "cat"), review(2, "dog"), of_deck("Reset", 5)
    kept, moved, last = review(3, "cat"), review(4, "cat", "guest"), review(9, "dog")
    deliver(site, wrong, misnamed, kept, moved, moved | {"user_id": "ann"}, reset, last)
    deliver(site, voided(wrong), amended(misnamed, item_id="cat"), voided(reset), merged("guest", "ann"))
    site.cli("archive", "--days", 0)
    assert site.value("SELECT count(*) FROM projection_engine.segments")

    assert deliver(site, late := review(0, "cat")) == ids(late, misnamed, kept, moved)
    assert cards(site) == {("ann", "cat"): ids(late, misnamed, kept, moved), ("ann", "dog"): ids(last)}
    site.cli("verify", "deck")


@pytest.mark.parametrize("fault", ["fold", "write"])
def test_a_late_event_that_fails_parks_only_its_key_and_changes_none_of_its_rows(site, fault):
    deck.deploy(site, time_order="item_id", lanes=1)
    deliver(site, *(sent := [review(5, "cat", session_id="first"), review(5, "cat", "bo")]))
    bad = review(1, "cat") if fault == "fold" else review(1, "dog", session_id="unwritable")
    deliver(site, bad, review(2, "cow"), other := review(1, "cat", "bo"))

    assert cards(site) == expected([other, *sent])
    assert site.sql("SELECT ordering_key FROM projection_engine.parked") == [("user:ann",)]


def test_the_watermarks_of_plain_time_order_serve_for_parts_and_back(site):
    sent = []
    for time_order, minute, calls in ((True, 9, 1), ("item_id", 5, 1), (True, 7, 3)):
        deck.deploy(site, time_order=time_order)
        sent.append(review(minute, f"card {minute}"))
        assert len(deliver(site, sent[-1])) == calls
    assert cards(site) == expected(sent)


def test_an_inline_fold_of_all_rows_follows_many_corrections_in_one_append(site):
    deck.deploy(site, inline=True)
    deliver(site, *(sent := [*(review(0, item) for item in "abcdefg"), of_deck("Trimmed", 1)]))
    deliver(site, *map(voided, sent[:4]))
    assert cards(site) == expected(sent[4:])


def test_an_event_that_a_later_slice_voids_leaves_no_row_after_many_corrections(site):
    site.configure(TIMING__APPEND_SLICE=0)
    deck.deploy(site, inline=True)
    deliver(site, *(sent := [review(0, item) for item in "abcde"]))
    deliver(site, *map(voided, sent[:4]), new := review(1, "new"), voided(new))
    assert cards(site) == expected(sent[4:])
