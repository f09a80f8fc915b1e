"""Who is merged with whom depends only on the set of merges and their voids."""

from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest

from models.learning.progress import ItemProgress, progress
from models.testing import check_any_order, given
from tasks.db.errors import Busy
from tasks.ingest import merges, unapplied
from tasks.journal import lookup
from tasks.operations import sweep
from tests.events import event, merged, recalled, voided
from tests.interleaving import elsewhere
from tests.site import ROOT
from tests.tasks.ingest.test_identity import kinds, reviews


def on(day, merge):
    return merge | {"occurred_at": f"2024-03-{day:02}T09:00:00Z"}


def two_owners(a, b, c):
    return [on(9, merged(a, c)), on(4, merged(a, b))], {b: 3, c: 4}


def a_mistake_put_right(a, b, c):
    return [mistake := on(3, merged(a, b)), voided(mistake), on(6, merged(a, c))], {b: 2, c: 5}


def a_circle(a, b, c):
    return [on(6, merged(c, a)), on(5, merged(b, c)), on(4, merged(a, b))], {c: 7}


def a_chain_that_is_cut(a, b, c):
    return [merged(a, b), link := merged(b, c), voided(link)], {b: 3, c: 4}


def a_circle_that_is_opened(a, b, c):
    return [first := on(1, merged(a, b)), on(2, merged(b, a)), voided(first)], {a: 3, c: 4}


CASES = [two_owners, a_mistake_put_right, a_circle, a_chain_that_is_cut, a_circle_that_is_opened]


def history(users):
    """1, 2 and 4 reviews, so that a sum tells whose they are."""
    return [recalled(user) for power, user in enumerate(users) for _ in range(2**power)]


@pytest.mark.parametrize("most_under_the_lock", [5000, 0])
def test_every_order_of_merges_and_voids_gives_the_same_people(site, monkeypatch, most_under_the_lock):
    monkeypatch.setattr(merges, "MOST_UNDER_THE_LOCK", most_under_the_lock)
    expected, rounds = {}, [[], [], [], []]
    for case in CASES:
        for number, order in enumerate(permutations(range(len(case(*"abc")[0])))):
            sent, result = case(*(users := [f"{case.__name__}-{number}-{letter}" for letter in "abc"]))
            expected |= result
            rounds[0] += history(users)
            for step, index in enumerate(order, 1):
                rounds[step].append(sent[index])

    for step, batch in enumerate(rounds):
        assert site.append(batch).accepted == len(batch)
        if step == 1:
            site.project()
            site.cli("archive", "--days", 0)

    assert reviews(site) == expected
    assert site.append(rounds[0]).duplicate == len(rounds[0])
    site.cli("verify")


@pytest.mark.parametrize("case", CASES)
def test_the_test_helpers_agree(case):
    sent, expected = case(*"abc")
    rows = given(progress, events := sent + history("abc")).rows(ItemProgress)
    assert {row.user_id: row.total_reviews for row in rows} == expected
    check_any_order(progress, events, shuffles=5)


def test_a_merge_that_has_no_effect_gives_a_notice(site):
    assert kinds(site.append([on(5, merged("a", "b"))])) == {}
    assert kinds(site.append([late := on(6, merged("a", "c"))])) == {"merged_before": 1}
    assert kinds(site.append([on(7, merged("b", "a"))])) == {"merge_circle": 1}
    assert kinds(site.append([on(4, merged("a", "d"))])) == {"merge_overtakes": 1}
    assert "an earlier one has merged" in site.json("events", "show", late["event_id"])["projectors"]["progress"]


def test_unmerge_voids_all_of_the_user_s_merges_and_an_operator_s_void_stays_with_its_event(site):
    site.append([*history("gab"), wrong := recalled("g"), on(1, merged("g", "a")), on(2, merged("g", "b"))])
    site.cli("events", "void", wrong["event_id"], "--yes")
    assert "unmerge one of the ids merged into them: 'g'" in site.cli("unmerge", "a", "--yes", status=1).output
    assert "undo that with `projections unmerge`" in site.cli("merge", "g", "b", "--yes", status=1).output

    said = site.cli("unmerge", "g", input="y\n").output

    assert "back from 'a', by voiding 2 merges into 'a', 'b'?" in said
    assert reviews(site) == {"g": 1, "a": 2, "b": 4}
    assert "is not merged" in site.cli("unmerge", "g", "--yes", status=1).output
    site.cli("merge", "g", "b", "--yes")
    assert reviews(site) == {"a": 2, "b": 5}


def test_no_inline_rule_can_refuse_an_unmerge(site):
    site.load(ROOT / "examples/handles.py")
    site.append([event("HandleClaimed", user_id="guest", handle="neko"), merge := merged("guest", "ann")])

    assert site.append([voided(merge)]).accepted == 1
    assert site.sql("SELECT user_id, handle FROM user_handles") == [("guest", "neko")]


def test_a_merge_into_an_erased_user_erases_only_once_it_takes_effect(site):
    site.append([*history("gab"), first := on(1, merged("g", "a")), second := on(2, merged("g", "b"))])
    site.append([recalled("h"), merged("h", "g"), on(3, merged("g", "b")) | {"reason": "b signed up"}])
    site.cli("erase", "b", "--yes")
    assert site.append([second]).duplicate == 1
    assert reviews(site) == {"a": 4}
    assert not [row for row in site.rows("projection_engine.journal") if b'"b' in bytes(row["data"])]

    site.append([voided(first)])
    sweep.maintain(site.service)

    assert reviews(site) == {"a": 2}
    assert site.append([recalled("g"), recalled("h")]).erased == 2
    site.cli("verify")


def during_the_move(monkeypatch, site, events):
    """Another thread of this process appends them once a long history has moved, which it could not under the lock."""
    monkeypatch.setattr(merges, "MOST_UNDER_THE_LOCK", 3)
    move_ahead, waiting = merges.Merging.before_the_lock, [events]

    def and_then_append(self, tx):
        move_ahead(self, tx)
        if self.ahead and waiting:
            assert elsewhere(site.append, waiting.pop()).accepted == len(events)

    monkeypatch.setattr(merges.Merging, "before_the_lock", and_then_append)
    return waiting


def test_others_append_while_a_long_history_moves_and_their_events_move_too(site, monkeypatch):
    site.append(sent := history("abg"))
    meanwhile = [recalled("other"), recalled("g"), voided(sent[-1], user_id="a"), sent[-2] | {"user_id": "a"}]
    waiting = during_the_move(monkeypatch, site, meanwhile)

    assert site.append([recalled("b"), merged("g", "a")]).accepted == 2

    assert (waiting, reviews(site)) == ([], {"a": 5, "b": 3, "other": 1})
    site.cli("verify")


def test_a_long_move_starts_again_if_another_merge_has_changed_where_it_leads(site, monkeypatch):
    site.append(history("abg"))
    waiting = during_the_move(monkeypatch, site, [merged("a", "b")])

    site.append([merged("g", "a")])

    assert (waiting, reviews(site)) == ([], {"b": 7})
    site.cli("verify")


@pytest.mark.parametrize("needs_it", ["its target", "its notice"])
def test_whoever_needs_a_void_that_is_moving_gives_up_the_append_lock_soon(site, monkeypatch, needs_it):
    site.append([voided(late := recalled("g"))])
    site.configure(TIMING__INLINE_LOCK_WAIT=0.05, TIMING__CORRECTION_WAIT=0.001)
    monkeypatch.setattr(merges, "MOST_UNDER_THE_LOCK", 0)
    move_ahead, waited = merges.Merging.before_the_lock, []
    action = (site.append, [late]) if needs_it == "its target" else (unapplied.notice_the_overdue, site.service)

    def and_then_try(self, tx):
        move_ahead(self, tx)
        if self.ahead:
            (attempt := pool.submit(*action)).exception(10)  # The usual wait for a lock is longer.
            waited.append(type(attempt.exception()))

    monkeypatch.setattr(merges.Merging, "before_the_lock", and_then_try)
    with ThreadPoolExecutor(1) as pool:
        site.append([merged("g", "a")])
    assert (waited, site.append([late]).accepted, reviews(site)) == ([Busy], 1, {})


def test_a_backfill_misses_no_event_that_is_locked_by_a_move(site, monkeypatch):
    site.append([*history("ag"), merge := merged("g", "a")])
    site.cli("archive", "--days", 0)
    site.append([recalled("g")])
    monkeypatch.setattr(merges, "MOST_UNDER_THE_LOCK", 0)
    move_ahead, found = merges.Merging.before_the_lock, []

    def recalls():
        with site.service.database.transaction() as tx:
            archived = lookup.identities_after(tx, 0, 99, pytest.fail)
            recent = lookup.identities_after(tx, archived[-1].position, 99, pytest.fail)
        return [one for one in archived + recent if one.event_type == "ItemRecalled"]

    def and_then_look(self, tx):
        move_ahead(self, tx)
        found.extend(elsewhere(recalls) if self.ahead else ())

    monkeypatch.setattr(merges.Merging, "before_the_lock", and_then_look)
    site.append([voided(merge)])
    assert len(found) == 4
