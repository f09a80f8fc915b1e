"""A mirror's copy follows its table."""

import pytest

from models import Refused
from tasks.celery_tasks import commands
from tasks.db.errors import StillFailing
from tasks.refold import rebuild_jobs, replay
from tests import alarms
from tests.alarms import alarm, happen, outside
from tests.events import merged, voided
from tests.readings import notes, reasons, run_task, scrape
from tests.site import until


@pytest.fixture
def site(site):
    alarms.reset()
    site.load("tests.alarms")
    site.append([alarm(f"u{number:02}") for number in range(20)])
    site.project()
    alarms.deploy(site, "mirror", batch_size=8, first_delay=60)
    return site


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
    site.cli("erase", "u03", "--yes", status=1)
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
    happen(site, alarm("next"))
    assert copy() == table(site) | {("u03", "a"): ""}
    assert [one["state"] for one in site.json("reactions", "show", "u03")] == [
        "dead" if error is Refused else "failing"
    ]
    happen(site, alarm("u03", text="good"))
    site.cli("resume", "copy")
    site.react()
    assert (copy(), site.json("dlq", "list")) == (table(site), [])


def refusing(user, reason):
    def check(changes):
        if any(change.key[0] == user for change in changes):
            raise Refused(reason)

    return check


def test_a_refused_row_can_be_retried(site):
    outside.check = refusing("ann", "full")
    happen(site, alarm())
    happen(site, alarm("bo"))
    outside.check = lambda _: None
    assert replay.replay(site.service, dead_letter_id=site.json("dlq", "list")[0]["id"])["ok"]
    assert copy() == table(site)


def test_an_erased_users_deletion_that_was_refused_leaves_nothing_once_it_is_taken(site):
    outside.check = refusing("u00", "it had private text")
    assert "no worker serves the queue copy" in site.cli("erase", "u00", "--yes", status=1).output
    site.react()
    happen(site, alarm("bo"))
    assert "dlq retry --projector copy" in site.cli("status").output
    [letter] = site.rows("projection_engine.dead_letters")
    assert "private" not in str(letter)
    outside.check = lambda _: None
    assert replay.replay(site.service, dead_letter_id=letter["id"])["ok"]
    assert site.rows("projection_engine.dead_letters") == []


def test_an_erasure_is_pending_while_a_mirror_is_paused_and_everything_says_why(site):
    why = "the mirror copy has yet to delete the rows, but it is paused; run `projections resume copy`"
    happen(site, alarm("u01", "b"))
    site.append([merged("u01", "u00")])
    site.cli("pause", "copy")
    for _ in range(2):
        assert site.json("erase", "u00", "--yes", status=1)["pending"] == [why]
    assert site.json("status")["erasures"] == notes(site.service, "erasure") == [f"2 erasures not complete: {why}"]
    assert why in site.cli("readmit", "u01", status=1).stderr
    with pytest.raises(StillFailing, match="it is paused"):
        run_task(site.service, commands.erase, user_id="u00")
    site.sql("UPDATE projection_engine.tombstones SET started_at = now() - interval '1 hour'")
    assert reasons(site.service, why) and scrape(site.service)["unfinished_erasures",] == 2

    site.cli("resume", "copy")
    site.react()

    assert site.cli("erase", "u00", "--yes").output.startswith("erased: ")
    assert (copy(), site.json("status")["erasures"]) == (table(site), [])
    assert site.value("SELECT count(ordering_key) FROM projection_engine.tombstones") == 0
    outcomes = [one["outcome"] for one in site.json("actions") if one["action"] == "erase"]
    assert outcomes == ["done", "pending", "pending", "pending"]


def test_a_backfill_that_stopped_at_an_erased_user_s_row_starts_again(site):
    site.sql("""UPDATE projection_engine.reactions SET backfill_after = '{"user_id": "u07", "name": "u08"}'""")
    for user, left in (("u08", True), ("u07", False)):
        site.cli("erase", user, "--yes", status=1)
        assert bool(site.value("SELECT backfill_after FROM projection_engine.reactions")) == left


@pytest.mark.slow
def test_an_erasure_waits_for_a_mirror_s_worker(site):
    (module := site.folder / f"{site.folder.name}_worker.py").write_text(
        "from tests.alarms import alarms, declared, reset\nreset()\nreaction = declared('mirror')\n"
    )
    site.worker("copy", PROJECTOR_MODULES=module)
    until(lambda: site.service.heartbeats.served(["copy"]))
    assert site.json("erase", "u00", "--yes") == {"events": 1, "rows": 1, "dead_letters": 0, "rejected": 0}
    assert site.rows("projection_engine.planned") == site.rows("projection_engine.row_states") == []
