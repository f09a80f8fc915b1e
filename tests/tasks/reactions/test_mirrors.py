"""A mirror's copy follows its table."""

import pytest

from models import Refused
from tasks.repair import rebuild_jobs, replay
from tests import alarms
from tests.alarms import alarm, outside
from tests.events import merged, voided


@pytest.fixture
def site(site):
    alarms.reset()
    site.load("tests.alarms")
    site.append([alarm(f"u{number:02}") for number in range(20)])
    site.project()
    alarms.deploy(site, "mirror", batch_size=8, first_delay=60)
    return site


def happen(site, *events):
    site.append(events)
    site.project()
    site.react()


def copy():
    rows, versions = {}, {}
    for change in (change for batch in outside.batches for change in batch):
        assert change.version > versions.get(change.key, 0)
        rows[change.key], versions[change.key] = change.row, change.version
    return {key: row.text for key, row in rows.items() if row}


def table(site):
    return {(user, name): text for user, name, text in site.sql("SELECT user_id, name, text FROM alarms")}


def test_it_backfills_in_batches_and_again_when_asked(site):
    assert ([len(batch) for batch in outside.batches], copy()) == ([8, 8, 4], table(site))
    outside.batches.clear()
    site.cli("reactions", "resend", "copy")
    site.react()
    assert copy() == table(site)


def test_it_follows_corrections_erasures_and_rebuilds(site):
    happen(site, wrong := alarm("u00", text="wrong"), alarm("u01", text="off"), alarm("u02", "b"))
    assert copy()["u00", "a"] == "wrong"
    site.cli("erase", "u03", "--yes")
    site.sql("UPDATE alarms SET name = 'damaged' WHERE user_id = 'u05'")
    happen(site, voided(wrong), merged("u02", "u04"))
    assert copy() == table(site)
    rebuild_jobs.request(site.service, ["alarms"])
    happen(site)
    assert copy() == table(site) and len(copy()) == 18
    site.sql("TRUNCATE alarms")
    site.react()
    assert copy() == {}


def test_changes_that_wait_are_merged_into_the_present_state(site):
    outside.batches.clear()
    site.cli("pause", "copy")
    for text in "xyz":
        happen(site, alarm(text=text))
    assert site.json("reactions")[0]["waiting"] == 1
    site.cli("resume", "copy")
    site.react()
    assert [[change.row.text for change in batch] for batch in outside.batches] == [["z"]]


@pytest.mark.parametrize("error", [Refused, ValueError])
def test_one_bad_row_is_found_and_holds_up_no_other(site, error):
    def check(changes):
        if any(change.row.text == "bad" for change in changes):
            raise error("not that one")

    outside.check = check
    happen(site, *(alarm(f"u{number:02}", text="bad" if number == 3 else "new") for number in range(8)))
    site.cli("resume", "copy")
    site.react()
    assert copy() == table(site) | {("u03", "a"): ""}
    assert [one["state"] for one in site.json("reactions", "show", "u03")] == [
        "dead" if error is Refused else "failing"
    ]
    happen(site, alarm("u03", text="good"))
    site.cli("resume", "copy")
    site.react()
    assert (copy(), site.json("dlq", "list")) == (table(site), [])


def test_a_refused_row_can_be_retried(site):
    def refuse(_):
        raise Refused("full")

    outside.check = refuse
    happen(site, alarm())
    outside.check = lambda _: None
    assert replay.replay(site.service, dead_letter_id=site.json("dlq", "list")[0]["id"])["ok"]
    assert copy() == table(site)


def test_an_erased_users_deletion_that_was_refused_leaves_nothing_once_it_is_taken(site):
    def refuse(_):
        raise Refused("it had private text")

    outside.check = refuse
    site.cli("erase", "u00", "--yes")
    site.react()
    [letter] = site.rows("projection_engine.dead_letters")
    assert "private" not in str(letter)
    outside.check = lambda _: None
    assert replay.replay(site.service, dead_letter_id=letter["id"])["ok"]
    assert site.rows("projection_engine.dead_letters") == []
