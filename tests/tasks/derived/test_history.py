"""History stays history along a chain, wherever batches and rounds end."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from tasks.derived import sink
from tests import levels
from tests.events import merged, recalled, voided
from tests.levels import happen, outside, rule
from tests.readings import notes


def now():
    return datetime.now(UTC).isoformat()


def arrive(site, events, together):
    """`together` says which steps take all the events at once: the projectors', the derived table's or none."""
    for event in events:
        site.append([event])
        if together != "batch":
            site.project()
        if together == "nothing":
            site.derive()
    happen(site)


@pytest.mark.parametrize("together", ["nothing", "round", "batch"])
def test_only_what_news_calls_for_is_sent(site, together):
    levels.deploy(site, notifies=["level", "item"])
    arrive(site, [recalled(), recalled(), recalled(at=now()), recalled()], together)
    assert sorted(outside.sent) == ["all 3", "ann 3"]


@pytest.mark.parametrize("together", ["nothing", "round"])
def test_the_order_holds_across_users_and_lookups(site, together):
    levels.deploy(site, notifies=["level", "item"])
    happen(site, rule(4), *(recalled() for _ in range(4)))
    arrive(site, [rule(2), rule(1, at=now()), recalled("bo")], together)
    assert sorted(outside.sent) == ["all 3", "all 4", "ann 3", "ann 4"]


def test_a_fill_and_a_new_version_send_nothing_even_for_a_row_that_changes_meanwhile(site, monkeypatch):
    happen(site, recalled(), recalled(), recalled("bo", at=now()))
    with monkeypatch.context() as patch:
        patch.setattr(sink, "catch_up", lambda *_: None)
        levels.deploy(site, notifies=["level"])
    happen(site, recalled(at=now()))
    levels.deploy(site, notifies=["level"], version=2)
    assert outside.sent == ["ann 3"]


def test_changes_that_were_owed_before_a_notify_was_deployed_are_history_to_it(site):
    levels.deploy(site)
    site.append([recalled(at=now())])
    site.project()
    levels.deploy(site, notifies=["level"])
    happen(site, recalled(at=now()))
    assert outside.sent == ["ann 2"]


def test_news_is_still_news_once_its_dead_letter_is_resolved(site):
    levels.deploy(site, notifies=["level"])
    outside.called = lambda _: 1 / 0
    happen(site, recalled(at=now()))
    outside.called = lambda _: None
    levels.deploy(site, notifies=["level"], version=2)
    assert outside.sent == ["ann 1"]


@pytest.mark.parametrize("cure", ["history", "version"])
def test_history_and_news_stay_apart_in_a_row_that_was_a_dead_letter(site, cure):
    levels.deploy(site, notifies=["level"])
    outside.called = lambda _: 1 / 0
    arrive(site, [recalled(), recalled(), recalled(), recalled(at=now())], "nothing")
    outside.called = lambda _: None
    if cure == "version":
        levels.deploy(site, notifies=["level"], version=2)
    else:
        happen(site, recalled())
    assert outside.sent == ["ann 4"]


def test_history_is_passed_though_its_source_row_has_gone_by_the_next_round(site):
    levels.deploy(site, notifies=["level"])
    arrive(site, [first := recalled(), voided(first, now())], "round")
    happen(site, recalled(at=now()), recalled(at=now()))
    assert outside.sent == ["ann 2"]


def test_a_group_sends_nothing_while_a_merged_user_counts_twice(site):
    levels.deploy(site, notifies=["item"])
    happen(site, recalled(at=now()), recalled("bo", at=now()))
    site.append([merged("bo", "ann") | {"occurred_at": now()}])
    site.project()
    site.sql("INSERT INTO levels VALUES ('ann', 'cat', 2)")  # As if a round had ended between the two users.
    site.react()
    assert notes(site.service, "item_up holds back 1 message for rows that levels has yet to recompute")
    happen(site)
    assert outside.sent == ["all 1", "all 2"]


def test_a_timer_waits_for_the_rows_that_its_key_is_owed(site):
    levels.deploy(site, notifies=["timer"])
    site.cli("pause", "timer")
    happen(site, first := recalled(at=now()), recalled("bo", at=now()))
    site.append([voided(first, now())])
    site.project()
    site.cli("resume", "timer")
    site.react()
    assert outside.sent == ["bo"]
    happen(site)
    assert outside.sent == ["bo"]


@pytest.mark.parametrize("together", ["nothing", "round", "small rounds", "batch"])
def test_a_total_over_several_rows_passes_through_its_states_in_their_order(site, together, monkeypatch):
    levels.deploy(site, notifies=["user"])
    if together == "small rounds":
        monkeypatch.setattr(sink, "_POLICY", replace(sink._POLICY, batch_size=2))
    old = [recalled(item=item) for item in ("cat", "dog", "oak", "dog")]
    arrive(site, [*old[:3], recalled(at=now()), old[3], recalled(item="oak", at=now())], together)
    assert outside.sent == ["sum 4", "sum 6"]


def test_the_state_from_before_a_notify_is_history_to_it_even_if_later_history_undoes_it(site):
    levels.deploy(site)
    site.append([recalled()])
    site.project()
    levels.deploy(site, notifies=["level"])
    arrive(site, [rule(2), rule(1, at=now())], "round")
    assert outside.sent == []
