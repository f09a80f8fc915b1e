"""A derived table equals its function of the present rows, whatever changes them and in whichever order."""

import random
import runpy
from dataclasses import replace

import pytest
from msgspec.structs import asdict

from models.testing import given
from tasks.derived import progress, sink
from tasks.operations import erasure, person_export
from tasks.outbox import loop
from tasks.refold import replay
from tests import levels
from tests.events import amended, created, merged, recalled, simulated, voided
from tests.levels import happen, outside, rule, stored
from tests.site import ROOT

EXAMPLES = [ROOT / f"examples/{name}.py" for name in ("badges", "categories", "retention")]


@pytest.fixture
def small_rounds(monkeypatch):
    monkeypatch.setattr(sink, "_POLICY", replace(sink._POLICY, batch_size=11))


def one_round(site):
    own = sink.destination(site.service, site.service.registry.derived["levels"])
    loop.one_pass(site.service, replace(own, seconds=0))


def test_the_examples_are_filled_and_then_follow_an_older_worker_as_the_test_helper_computes(site):
    events = [*simulated(users=4, days=9), *(recalled("ann", f"w{n % 2}") for n in range(100))]
    events += [created("w0", category="words"), created("w1", category="words")]
    random.Random(1).shuffle(events)
    site.append(events[::2])
    site.project()
    older = site.service
    site.load(*EXAMPLES)
    assert site.rows("category_recalls")
    site.append(events)
    site.project(older)
    site.derive()
    for example, name in zip(EXAMPLES, ("badges", "category_badges", "retention"), strict=True):
        maker = runpy.run_path(example)[name]
        assert site.rows(name) == list(map(asdict, given(maker, events).rows(maker.table.row))) != []
    assert site.json("verify")["differing"] == 0


def test_a_looked_up_row_may_arrive_late_change_and_be_voided(site):
    levels.deploy(site)
    happen(site, recalled(), recalled(), recalled("bo"), recalled("bo", "dog"))
    assert stored(site) == ["ann cat 1", "ann cat 2", "bo cat 1", "bo dog 1"]
    happen(site, late := rule(2))
    assert stored(site) == ["ann cat 1", "bo dog 1"]
    happen(site, amended(late, per_level=3))
    assert stored(site) == ["bo dog 1"]
    happen(site, voided(late, "2024-05-01T00:00:00Z"))
    assert site.sql("SELECT * FROM item_levels ORDER BY 1") == [("cat", 3), ("dog", 1)]


SHARES = """
from models import Rollup, Row, UserStreak, derived

everyone = Rollup("everyone", UserStreak, count="learners")

class Share(Row):
    table = "shares"
    user_id: str
    among: int = 0

@derived
def shares(streak: UserStreak, total: everyone.Row) -> Share:
    return Share(streak.user_id, total.learners)
"""


@pytest.mark.usefixtures("small_rounds")
def test_every_row_can_look_up_the_one_row_of_a_rollup_without_by(site):
    levels.deploy(site, SHARES)
    happen(site, *(recalled(f"u{number}") for number in range(10)))
    site.append([recalled()])
    site.project()
    assert [one.name for one in progress.behind(site.service, "user:u1", None)[1]] == ["shares"]
    site.derive()
    assert site.sql("SELECT among, count(*) FROM shares GROUP BY 1") == [(11, 11)]


def test_rows_follow_a_merge_and_its_void(site):
    levels.deploy(site)
    happen(site, recalled(), recalled("bo"), merge := merged("bo", "ann"))
    assert stored(site) == ["ann cat 1", "ann cat 2"]
    happen(site, voided(merge))
    assert stored(site) == ["ann cat 1", "bo cat 1"]


@pytest.mark.usefixtures("small_rounds")
def test_many_dependants_are_worked_through_in_chunks_that_hold_up_nobody(site):
    levels.deploy(site)
    happen(site, *(recalled(f"u{n:02}") for n in range(40)), recalled("ann", "dog"))
    site.append([rule(2)])
    site.project()
    one_round(site)
    assert site.value("SELECT levels FROM item_levels WHERE item_id = 'cat'") == 32
    site.append([recalled("bo", "oak"), rule(2, "dog")])
    site.project()
    one_round(site)
    assert [row for row in stored(site) if " cat " not in row] == ["bo oak 1"]
    assert len(stored(site)) > 20
    site.derive()
    assert stored(site) == ["bo oak 1"]


@pytest.mark.usefixtures("small_rounds")
def test_a_row_that_keeps_changing_reaches_all_its_dependants_and_its_entries_do_not_pile_up(site):
    levels.deploy(site)
    happen(site, *(recalled(f"u{n:02}") for n in range(24)))
    for number in range(10):
        site.append([rule(2 + number)])
        site.project()
        one_round(site)
    assert stored(site) == []
    assert site.value("SELECT count(*) FROM projection_engine.owed_rows") <= 4


def test_a_change_that_commits_during_a_round_is_followed_by_the_next(site):
    levels.deploy(site)
    other = site.connect()

    def change_once(_):
        levels.reset()
        other.database.run("INSERT INTO item_rules VALUES ('cat', 2)")

    outside.called = change_once
    happen(site, recalled(), recalled())
    assert stored(site) == ["ann cat 1"]


def test_rows_that_there_was_no_room_for_stay_owed(site, monkeypatch):
    monkeypatch.setattr("tasks.derived.computing.MOST_ROWS", 1)
    site.append([recalled(user) for user in "aabbcc"])
    site.project()
    levels.deploy(site)
    assert len(stored(site)) == 6
    happen(site, rule(2), recalled("a"), recalled("a"))
    assert stored(site) == ["a cat 1", "a cat 2", "b cat 1", "c cat 1"]
    assert site.json("verify")["differing"] == 0
    site.append([rule(9)])
    site.project()
    one_round(site)
    assert len(stored(site)) > 1
    site.derive()
    assert stored(site) == []


def test_the_entry_that_stands_for_several_changes_has_the_time_of_the_oldest(site, small_rounds):
    levels.deploy(site)
    happen(site, *(recalled(f"u{n:02}") for n in range(12)))
    site.sql("INSERT INTO item_rules VALUES ('cat', 2)")
    site.sql("SET LOCAL projections.owed_since = '2020-01-01Z'; UPDATE item_rules SET per_level = 3")
    one_round(site)
    assert site.sql("SELECT since::date::text FROM projection_engine.owed_rows") == [("2020-01-01",)]


def everything_stored(site):
    names = ["levels", *(f"projection_engine.{name}" for name in ("owed_rows", "failed_rows", "dead_letters"))]
    return repr([site.sql(f"TABLE {name}") for name in names])


@pytest.mark.usefixtures("small_rounds")
@pytest.mark.parametrize("declared", [True, False])
def test_an_erasure_reaches_a_paused_table_its_dead_letters_and_a_pass_that_stopped_at_the_user(site, declared):
    unaware = site.service
    levels.deploy(site, notifies=["level"])
    outside.called = lambda row: 1 / (row.item_id != "bad")
    happen(site, *(recalled(f"a{n}") for n in range(7)), recalled("ann"), recalled("ann", "bad"), recalled("bo"))
    assert "levels" in person_export.of_person(service := site.service if declared else unaware, "user:ann")["rows"]
    site.append([rule(1)])
    site.project()
    one_round(site)
    assert "ann" in site.value("SELECT after FROM projection_engine.owed_rows")
    site.cli("pause", "levels")
    site.append([recalled("ann")])
    site.project()
    assert "pending" not in erasure.erase(service, "user:ann")
    assert "ann" not in everything_stored(site)
    assert site.value("SELECT levels FROM item_levels") == 8


def test_an_erasure_during_a_round_is_not_undone_by_it(site):
    levels.deploy(site)
    other = site.connect()

    def erase_once(_):
        levels.reset()
        erasure.erase(other, "user:ann")

    outside.called = erase_once
    levels.deploy(site, time_limit=60)
    happen(site, recalled(), recalled("bo"))
    assert stored(site) == ["bo cat 1"]


def test_the_erasure_of_a_looked_up_key_is_pending_until_its_dependants_are_recomputed(site):
    levels.deploy(site)
    happen(site, recalled(), rule(2))
    [pending] = erasure.erase(site.service, "item:cat")["pending"]
    assert "levels has yet to recompute" in pending
    site.derive()
    assert stored(site) == ["ann cat 1"]
    assert "pending" not in erasure.erase(site.service, "item:cat")


def test_the_erasure_of_a_looked_up_key_is_pending_while_a_later_link_or_a_failed_row_may_show_its_data(site):
    site.load(EXAMPLES[1])
    happen(site, created(category="secret"), *(recalled() for _ in range(100)))
    site.cli("pause", "category_badges")
    erasure.erase(site.service, "item:cat")
    site.derive()
    [pending] = erasure.erase(site.service, "item:cat")["pending"]
    assert "run `projections resume category_badges`" in pending
    site.sql("ALTER TABLE category_badges ADD CHECK (category <> '')")
    site.cli("resume", "category_badges")
    site.derive()
    [pending] = erasure.erase(site.service, "item:cat")["pending"]
    assert "category_badges has failed on rows" in pending
    replay.discard(site.service, site.json("dlq", "list")[0]["id"])
    assert "pending" not in erasure.erase(site.service, "item:cat")
