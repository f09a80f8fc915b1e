"""A function that fails costs one source row, as a dead letter."""

import threading

import pytest

from tasks.refold import replay
from tests import levels
from tests.events import recalled, voided
from tests.levels import happen, outside, rule, stored
from tests.readings import notes, reasons, scrape
from tests.site import until
from tests.timing import SOON_AFTER_THE_TIME_LIMIT


@pytest.fixture
def released():
    yield (event := threading.Event())
    event.set()


@pytest.mark.parametrize("error", ["ZeroDivisionError", "Hung: levels did not return within 0.3 s", "Unwritable"])
def test_the_row_keeps_its_old_rows_and_is_named_everywhere_until_it_is_retried(site, released, error):
    levels.deploy(site, time_limit=0.3)
    happen(site, recalled())
    fail = {"Z": lambda: 1 / 0, "H": released.wait, "U": lambda: "\0"}[error[0]]
    outside.note = lambda row: fail() if row.user_id == "ann" else ""
    happen(site, recalled("al"), recalled(), recalled("bo"))
    assert stored(site) == ["al cat 1", "ann cat 1", "bo cat 1"]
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
    happen(site, rule(2))
    assert (stored(site), notes(site.service, "levels")) == (["ann cat 1"], [])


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
