"""A function that fails costs one source row, as a dead letter."""

import threading

import pytest

from tasks.queries.read_your_writes import Write
from tasks.queries.waits import Wait
from tasks.refold import rebuild_jobs, replay
from tests import levels
from tests.events import created, recalled, voided
from tests.levels import happen, outside, rule, stored
from tests.readings import notes, reasons, scrape
from tests.site import ROOT, until
from tests.timing import SOON_AFTER_THE_TIME_LIMIT


@pytest.fixture
def released():
    yield (event := threading.Event())
    event.set()


@pytest.mark.parametrize("error", ["ZeroDivisionError", "Hung: levels did not return within 0.3 s", "Unwritable"])
def test_the_row_keeps_its_old_rows_and_is_named_everywhere_until_it_is_retried(site, released, error, caplog):
    levels.deploy(site, time_limit=0.3)
    happen(site, recalled())
    fail = {"Z": lambda: 1 / 0, "H": released.wait, "U": lambda: "\0"}[error[0]]
    outside.note = lambda row: fail() if row.user_id == "ann" else ""
    happen(site, recalled("al"), recalled(), recalled("bo"))
    assert stored(site) == ["al cat 1", "ann cat 1", "bo cat 1"]
    assert error[0] != "Z" or "levels failed on 1 row (test_failures.py, line " in caplog.text
    [letter] = site.json("dlq", "list", "--projector", "levels")
    assert (letter["kind"], letter["ordering_key"], letter["event_id"]) == ("row", "user:ann", '["ann","cat"]')
    assert reasons(site.service, f"levels is stale for 1 source row, as one failed with {error}")
    assert scrape(site.service)["derived_dead_letters", "levels"] == 1
    assert "levels has failed on some rows" in site.cli("wait", status=1).output
    assert {one["ordering_key"] for one in site.json("verify", status=1)["differences"]} == {"user:ann"}
    assert not replay.replay(site.service, dead_letter_id=letter["id"])["ok"]
    levels.reset()
    assert replay.replay(site.service, dead_letter_id=letter["id"])["ok"]
    assert ("ann cat 2" in stored(site), site.json("dlq", "list"), reasons(site.service, "levels is")) == (True, [], [])


@pytest.mark.parametrize("cure", ["lookup", "void", "version"])
def test_a_change_that_removes_the_cause_resolves_the_letter(site, cure):
    levels.deploy(site)
    happen(site, first := recalled(), rule(0))
    assert len(site.json("dlq", "list")) == 1
    if cure == "version":
        site.sql("ALTER TABLE item_rules DISABLE TRIGGER USER; DELETE FROM item_rules")
        site.sql("ALTER TABLE item_rules ENABLE TRIGGER USER")
        levels.deploy(site, version=2)
    else:
        happen(site, rule(1) if cure == "lookup" else voided(first))
    assert (site.json("dlq", "list"), stored(site)) == ([], ["ann cat 1"] * (cure != "void"))


def test_a_discarded_row_has_no_derived_rows_for_as_long_as_it_fails(site):
    levels.deploy(site)
    happen(site, recalled())
    happen(site, rule(0))
    replay.discard(site.service, site.json("dlq", "list")[0]["id"])
    happen(site, recalled())
    assert (stored(site), site.json("dlq", "list"), site.json("verify")["differing"]) == ([], [], 0)
    assert notes(site.service, "levels leaves out 1 source row")
    site.cli("wait")
    rebuild = rebuild_jobs.request(site.service, ["levels"])
    site.derive()
    assert [(one["state"], one["keys_failed"]) for one in rebuild_jobs.progress(site.service.database, rebuild)] == [
        ("done", 0)
    ]
    happen(site, rule(2))
    assert (stored(site), notes(site.service, "levels")) == (["ann cat 1"], [])


def test_a_replay_of_the_user_tries_their_failed_rows_again(site):
    levels.deploy(site)
    outside.note = lambda _: 1 / 0
    happen(site, recalled(), recalled("bo"))
    assert "ZeroDivisionError" in replay.replay(site.service, "user:ann")["projectors"]["levels"]["error"]
    levels.reset()
    assert replay.replay(site.service, "user:ann")["ok"]
    assert (stored(site), len(site.json("dlq", "list"))) == (["ann cat 1"], 1)


def test_a_wait_does_not_give_up_on_a_failed_row_while_a_change_is_on_its_way_to_it(site):
    site.load(ROOT / "examples/categories.py")
    site.sql("ALTER TABLE category_badges ADD CHECK (category <> '')")
    happen(site, *(recalled() for _ in range(100)))
    assert Wait(site.service, Write(0, "user:ann")).outcome().holdups[0].stuck
    wait = Wait(site.service, Write(site.append([created(category="pets")]).position, "user:ann"))
    assert wait.outcome() is None
    site.derive()
    assert wait.outcome().holdups == []


OTHER_SOURCE = """
from models import UserStreak, derived
from tests.levels import Level

@derived
def table(streak: UserStreak) -> Level:
    return Level(streak.user_id, "all", 1)
"""


@pytest.mark.parametrize("change", ["another source", "dropped"])
def test_the_letters_and_rebuilds_of_a_former_table_end_with_it(site, change):
    levels.deploy(site)
    happen(site, recalled(), rule(0))
    rebuild_jobs.request(site.service, ["levels"])
    if change == "dropped":
        site.sql("DROP TABLE levels, item_levels")
        site.load()
    else:
        levels.deploy(site, OTHER_SOURCE)
    assert (site.json("dlq", "list"), rebuild_jobs.progress(site.service.database)) == ([], [])


def test_a_fault_of_the_table_blames_no_row_and_shows_with_its_cause(site):
    levels.deploy(site)
    site.sql("ALTER TABLE levels RENAME note TO other")
    site.append([recalled()])
    site.project()
    site.cli("verify", "levels", "--repair", status=1)
    assert reasons(site.service, "levels is failing, with 1 change waiting")
    assert "column stored.note does not exist" in site.cli("status").output
    site.sql("ALTER TABLE levels RENAME other TO note")
    site.derive()
    assert (stored(site), site.json("dlq", "list")) == (["ann cat 1"], [])


@pytest.mark.slow
def test_a_function_that_ends_its_process_costs_only_its_row(site):
    crash = "import os\noutside.called = lambda row: row.user_id == 'ann' and os._exit(1)"
    levels.deploy(site, crash)
    levels.reset()
    site.append([recalled("al"), recalled(), recalled("bo")])
    site.worker(**SOON_AFTER_THE_TIME_LIMIT)
    site.beat()
    [letter] = until(lambda: site.json("dlq", "list"))
    assert (letter["error"], stored(site)) == ("Fatal: levels ended or froze the process", ["al cat 1", "bo cat 1"])
