"""Deploying, checking, rebuilding and waiting for derived tables."""

import pytest

from tasks.db.errors import Problem
from tasks.deploy.migrate import migrate
from tasks.derived import sink
from tasks.journal import entries
from tasks.operations import sampling
from tasks.outbox import waking
from tasks.queries.read_your_writes import Write, look
from tasks.refold import rebuild_jobs
from tests import levels
from tests.events import created, recalled
from tests.levels import happen, outside, rule, stored
from tests.readings import notes, reasons
from tests.site import ROOT

CATEGORIES = ROOT / "examples/categories.py"
TAMPER = """
    DELETE FROM levels WHERE user_id = 'ann'; UPDATE levels SET note = 'x' WHERE user_id = 'bo';
    INSERT INTO levels VALUES ('zed', 'cat', 1)
"""
RIGHT = ["ann cat 1", "bo cat 1", "cy cat 1"]


@pytest.fixture
def three(site):
    levels.deploy(site)
    happen(site, recalled(), recalled("bo"), recalled("cy"))


def kinds(report):
    return {one["ordering_key"]: one["kind"] for one in report["differences"]}


@pytest.mark.usefixtures("three")
def test_verify_names_wrong_rows_but_not_owed_ones_and_repairs_them(site, monkeypatch):
    monkeypatch.setattr("tasks.derived.checking.SPAN_ROWS", 2)
    site.sql(TAMPER)
    site.append([recalled("cy"), recalled("di", "dog"), rule(2, "dog")])
    site.project()
    assert kinds(site.json("verify", status=1)) == {"user:ann": "missing", "user:bo": "changed", "user:zed": "extra"}
    assert kinds(site.json("verify", "levels", "--user", "zed", status=1)) == {"user:zed": "extra"}
    sampling.verify_sample(site.service, site.service.registry.projector("progress"))
    assert notes(site.service, "levels differs from its inputs in 2 rows")
    assert site.json("verify", "--repair")["repaired"] == 3
    assert (stored(site), site.json("verify")["differing"]) == ([*RIGHT, "cy cat 2"], 0)
    assert not notes(site.service, "levels")


def test_one_repair_mends_a_whole_chain_without_a_worker(site):
    site.load(CATEGORIES)
    happen(site, *(recalled() for _ in range(100)))
    site.sql("UPDATE item_progress_view SET total_reviews = 1")
    site.derive()
    assert site.rows("category_badges") == []
    site.cli("verify", "--repair")
    assert site.rows("category_badges") == [{"user_id": "ann", "category": ""}]


@pytest.mark.usefixtures("three")
def test_a_rebuild_recomputes_one_user_or_all_and_can_be_cancelled(site):
    site.sql(f"{TAMPER}; UPDATE item_levels SET levels = 9")
    rebuild_jobs.request(site.service, ["levels"], user_id="ann")
    site.derive()
    assert stored(site) == [*RIGHT, "zed cat 1"]
    [whole] = rebuild_jobs.request(site.service, ["item_levels"])
    site.derive()
    [ended] = rebuild_jobs.progress(site.service.database, [whole])
    assert (ended["state"], ended["keys"], ended["rows_changed"]) == ("done", 4, 3)
    assert (stored(site), site.json("verify")["differing"]) == (RIGHT, 0)
    rebuild_jobs.request(site.service, ["levels"])
    assert [one["state"] for one in site.json("rebuild", "--cancel", "levels")] == ["cancelled"]
    site.derive()
    assert site.rows("projection_engine.owed_rows") == []


@pytest.mark.usefixtures("three")
def test_a_new_version_is_planned_and_recomputed_and_older_code_may_no_longer_write(site):
    older, outside.note = site.service, lambda row: "new" if row.user_id == "bo" else ""
    assert "raise its version" in site.cli("plan", status=1).output
    site.configure(PROJECTOR_MODULES=levels.module(site, version=2))
    planned = site.cli("plan").output
    assert "fill levels while events flow, as its version goes from 1 to 2" in planned
    assert "levels: 0 appear, 1 change, 0 go" in planned
    assert reasons(site.service, "levels was deployed with other code (version)")
    migrate(site.service)
    assert site.sql("SELECT user_id FROM levels WHERE note = 'new'") == [("bo",)]
    site.append([recalled("di")])
    site.project()
    waking.deliver(older, sink.sink_name("levels"))
    assert ("di cat 1" in stored(site), sink.problem(older.database, "levels")) == (False, None)
    assert notes(site.service, "deliver failed for levels: the derived table levels was deployed with other code")
    with pytest.raises(Problem, match="deployed with other code"):
        sink.recompute(older, older.registry.derived["levels"], [("bo", "cat")])


def test_the_plan_of_a_new_chain_says_what_it_knows(site):
    happen(site, recalled(), created(category="pets"))
    site.configure(PROJECTOR_MODULES=CATEGORIES)
    planned = site.cli("plan").output
    assert "build the index item_progress_view_item_id_user_id_idx" in planned
    assert "category_items: 1 appear" in planned
    assert "category_items is not deployed" in site.cli("wait", status=1).output
    assert "that is from the present rows of category_items, category_recalls" in planned


def test_the_workers_finish_a_fill_that_migrate_could_not(site, monkeypatch):
    happen(site, recalled())
    with monkeypatch.context() as patch:
        patch.setattr(sink, "catch_up", lambda *_: None)
        levels.deploy(site)
    assert reasons(site.service, "levels is being filled")
    assert (held_up(site, None), held_up(site, "user:ann")) == (["levels"], [])
    site.derive()
    assert (stored(site), reasons(site.service, "levels is")) == (["ann cat 1"], [])


@pytest.mark.usefixtures("three")
def test_a_trigger_that_was_off_shows_until_migrate_has_recomputed_the_table(site):
    site.sql("ALTER TABLE item_rules DISABLE TRIGGER USER")
    happen(site, rule(2))
    assert reasons(site.service, "levels may be wrong, as its trigger on item_rules is missing or disabled")
    migrate(site.service)
    assert (stored(site), reasons(site.service, "levels may")) == ([], [])


def test_a_table_that_is_no_longer_declared_is_reported_until_it_is_dropped(site):
    site.load(ROOT / "examples/badges.py")
    site.load()
    happen(site, recalled())
    assert notes(site.service, "badges is not declared here, and has 1 change waiting")
    site.sql("DROP TABLE badges")
    happen(site, recalled("bo"))
    migrate(site.service)
    assert site.rows("projection_engine.owed_rows") == site.rows("projection_engine.derived_tables") == []
    assert site.value("SELECT count(*) FROM pg_proc WHERE proname LIKE 'derived%'") == 0


def held_up(site, key, **options):
    return [
        one.projector for one in look(site.service, Write(entries.head(site.service.database), key), **options).holdups
    ]


def test_a_wait_covers_each_link_of_a_chain_and_only_the_changes_that_reach_its_key(site):
    site.load(CATEGORIES)
    happen(site, recalled(), recalled("bo", "dog"))
    site.append([created(category="pets")])
    keys = None, "user:ann", "user:bo", "item:cat"
    assert [held_up(site, key) for key in keys] == [["category_items"], ["category_items"], [], ["category_items"]]
    sink.catch_up(site.service, site.service.registry.derived["category_items"])
    assert [held_up(site, key) for key in keys] == [["category_badges"], ["category_badges"], [], ["category_badges"]]
    assert "no worker serves the queue category_badges" in site.cli("wait", "--timeout", 0, status=1).output
    site.cli("pause", "category_badges")
    assert "category_badges is paused" in site.cli("wait", status=1).output
    site.cli("resume", "category_badges")
    site.derive()
    assert [held_up(site, key) for key in keys] == [[]] * 4


@pytest.mark.usefixtures("three")
def test_a_wait_covers_the_projector_of_a_lookup_and_later_changes_do_not_prolong_it(site):
    site.append([rule(2)])
    assert held_up(site, "user:ann") == ["rules"]
    site.project()
    applied_by = look(site.service, Write(0)).applied_by
    site.derive()
    site.append([recalled()])
    site.project()
    assert (held_up(site, None), held_up(site, None, applied_by=applied_by)) == (["levels"], [])


def test_workers_keep_a_chain_and_rebuild_it_with_no_beat(site):
    site.load(CATEGORIES)
    site.worker()
    site.append([created(category="pets"), *(recalled() for _ in range(100))])
    site.cli("wait")
    assert site.rows("category_badges") == [{"user_id": "ann", "category": "pets"}]
    site.sql("DELETE FROM category_badges")
    assert "1 source rows recomputed, 1 rows changed" in site.cli("rebuild", "category_badges").output
    assert "pets" in site.cli("show", "ann", "--table", "category_badges").output
