"""A damaged segment costs only its key, everything says so, and all is right again once it is mended."""

import json

import pytest

from models import Event, Live
from tasks.db.errors import Problem
from tasks.operations import sampling, sweep
from tasks.projection.live_runner import LiveRunner
from tasks.refold import rebuild_jobs, replay
from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.bigquery_fixtures import flush, queue, switch_on
from tests.events import event, merged, recalled, voided
from tests.readings import reasons
from tests.trail import trails
from tests.workers.http.serving import answer, serving

CAUSE = "of the archive is damaged"
DECLARED = "tests.together.declared"
FLIP = """
    UPDATE projection_engine.segments SET data = set_byte(data, 30, get_byte(data, 30) # 1) WHERE ordering_key = %s
"""


def flip(site):
    """Damage Ann's segment, or mend it."""
    site.sql(FLIP, ["user:ann"])


def mend(site):
    """Beat does the rest."""
    flip(site)
    assert site.json("status")["damage"] == []
    sweep.maintain(site.service)
    site.project()
    assert (reasons(site.service, CAUSE), site.json("verify")["differing"]) == ([], 0)


@pytest.fixture
def events(site):
    site.append(sent := [recalled(user) for user in ("bob", "ann", "bob", "ann", "bob")])
    site.cli("archive", "--days", 0)
    return sent


@pytest.mark.parametrize("options", [{"lanes": 1}, {"inline": True, "strict": False}], ids=["lane", "inline"])
def test_a_lane_parks_the_key_and_goes_on(site, trail, events, options):
    trail.deploy(**options)
    site.take_over()
    flip(site)
    site.append(later := [recalled("ann"), recalled("bob")])
    trail.exhaust_retries()

    assert trail.applied() == {"bob": trails(events + later)["bob"]}
    assert list(trail.parked()) == ["user:ann"] and CAUSE in reasons(site.service, "trail has 1 parked key")[0]
    assert "catalog" not in {letter["projector"] for letter in trail.letters()}
    with pytest.raises(Problem, match="would not help"):
        replay.discard(site.service, trail.letters()[0]["id"])
    mend(site)
    assert trail.applied() == trails(events + later)


def test_no_refold_takes_the_events_for_absent(site, trail, events):
    site.append([voided(events[1])])
    site.project()
    right = trail.applied()
    flip(site)
    sampling.verify_sample(site.service, trail.projector)
    assert len(reasons(site.service, CAUSE)) == 1 and not site.value("SELECT sum(rows) FROM projection_engine.drift")
    assert {one["ordering_key"] for one in site.json("verify", status=1)["differences"]} == {"user:ann", None}
    assert site.json("verify", "--user", "bob")["differing"] == 0 and CAUSE in site.cli("status").stdout
    for command in (("history", "ann"), ("show", "ann", "--at", 5), ("export", "ann")):
        assert CAUSE in site.cli(*command, status=1).stderr
        site.cli(*(part.replace("ann", "bob") for part in map(str, command)))

    site.sql("UPDATE trail SET event_ids = '{}' WHERE user_id = 'bob'")
    assert CAUSE in site.cli("verify", "stats", "--repair", status=1).stdout
    rebuild_jobs.request(site.service, ["trail"])
    trail.exhaust_retries()
    assert trail.applied() == right and list(trail.parked()) == ["user:ann"]
    mend(site)
    assert (trail.applied(), trail.parked()) == (right, {})


def test_only_the_messages_that_need_the_segment_are_rejected_and_they_get_in_later(site, trail, events):
    site.project()
    flip(site)
    needing = [events[1], voided(events[3]), merged("ann", "cy")]
    fine = [events[0], recalled("ann"), recalled("di", event_id=events[1]["event_id"]), voided(events[2])]
    receipt = site.append([*fine[:2], *needing, *fine[2:], merged("di", "bob")])
    assert (receipt.accepted, receipt.duplicate) == (4, 1)
    assert [(one.message.line, CAUSE in one.reason) for one in receipt.rejections] == [(3, True), (4, True), (5, True)]
    assert reasons(site.service, CAUSE)
    mend(site)
    assert trail.applied()["cy"] == [events[1]["event_id"], fine[1]["event_id"]]
    assert site.json("rejected", "list") == []


def test_beat_finds_damage_that_nothing_has_read(site, events, monkeypatch):
    monkeypatch.setattr("tasks.journal.damage._AT_ONCE", 1)
    flip(site)
    for _ in range(2):
        sweep.maintain(site.service)
    assert len(reasons(site.service, CAUSE)) == 1


def test_a_live_projector_skips_the_events_and_says_why(site, events, caplog):
    live = Live("all", state=list)

    @live.on
    def seen(event: Event, _: list, now: object) -> str:
        return event.event_id

    flip(site)
    assert [update.position for update in LiveRunner(site.service, live, 0).step()] == [1, 3, 5]
    assert CAUSE in caplog.text


@pytest.mark.slow
def test_commands_over_the_whole_journal_go_on_and_say_what_they_left_out(site, events):
    site.append([recalled("cy") | {"event_type": "acme.ItemRecalled"}])
    site.configure(EVENT_TYPE_PREFIXES="acme.")
    flip(site)

    def partly(*command):
        done = site.cli("events", *command, status=1)
        assert CAUSE in done.output
        return done.stdout

    assert [one["position"] for one in json.loads(partly("list", "--item", "cat", "--json"))] == [1, 3, 5, 6]
    assert len(site.json("events", "list", "--user", "bob")) == 3
    assert (len(partly("export").splitlines()), len(partly("export", "--type", "ItemRecalled").splitlines())) == (4, 3)
    counts = {one["event_type"]: one["events"] for one in site.json("events", "types")}
    assert counts == {"ItemRecalled": 3, "acme.ItemRecalled": 1, "projections.Damaged": 2}
    assert CAUSE in site.cli("events", "show", events[1]["event_id"], status=1).stderr
    with serving(site) as api:
        listed = answer(api.get("/api/events"))
    assert len(listed["items"]) == 4 and CAUSE in listed["unreadable"][0]
    assert "changed 1 event" in partly("reread", "--yes")
    assert "4 events voided" in partly("void", "--type", "ItemRecalled", "--yes")
    assert site.json("archive", "--days", 0)["events"] == 1


def test_bigquery_gets_the_other_events_and_later_the_rest(site, events):
    def sent():
        for _ in range(4):
            flush(site)
        return sorted(int(row["position"]) for row in bigquery.view("events_latest"))

    with BigQueryDouble() as bigquery:
        switch_on(site, bigquery).cli("bq", "backfill", "journal")
        flip(site)
        assert sent() == [1, 3, 5]
        assert {CAUSE in row["last_error"] for row in queue(site, sync_status="failed")} == {True}
        assert "3" in (again := site.cli("bq", "backfill", "journal", status=1)).stdout and CAUSE in again.stderr
        site.project()
        assert CAUSE in reasons(site.service, "analytics has 1 parked key")[0]
        mend(site)
        assert sent() == [1, 2, 3, 4, 5] and queue(site, sync_status="failed") == []


def test_the_user_is_erased_with_the_ids_of_their_events(site, events):
    site.append([event("Odd", metadata={"user_id": "bob"})])
    site.project()
    site.cli("events", "void", events[1]["event_id"], "--yes")
    site.cli("archive", "--days", 0)
    flip(site)
    site.project()
    removed = site.json("erase", "ann", "--yes")
    assert removed["events"] == 3 and "2 events could not be read" in removed["warnings"][0]
    assert site.value("SELECT count(*) FROM projection_engine.archived_ids") == 4
    assert events[1]["event_id"] not in str(site.rows("projection_engine.actions"))
    assert (reasons(site.service, CAUSE), site.json("verify")["differing"]) == ([], 0)


def test_the_gaps_are_right_after_erasing_events_that_cannot_be_read(site):
    versions = [("ann", "of-ann", 3), ("ann", "shared", 1), ("bob", "shared", 3), ("bob", "of-bob", 2)]
    site.append(recalled(user, aggregate_id=name, aggregate_version=version) for user, name, version in versions)
    site.cli("archive", "--days", 0)
    flip(site)
    site.cli("erase", "ann", "--yes")
    assert [tuple(gap.values())[:3] for gap in site.rows("event_gaps_view")] == [("of-bob", 1, 1), ("shared", 2, 2)]
    assert site.json("verify")["differing"] == 0


def test_an_erasure_says_that_it_could_not_search_a_segment(site):
    site.append([recalled("bob"), event("Odd", item_id="cat", metadata={"user_id": "bob"})])
    site.sql("UPDATE projection_engine.journal SET ordering_key = 'item:cat' WHERE position = 2")
    site.cli("archive", "--days", 0)
    site.sql(FLIP, ["item:cat"])
    assert CAUSE in site.json("erase", "bob", "--yes")["warnings"][0]


def test_a_guest_can_join_an_account_that_has_a_damaged_segment(site, events):
    module = site.folder / "milestones_of_a_damaged_account.py"
    module.write_text(f"from {DECLARED} import REACTIONS\nnotify = REACTIONS['milestones']")
    site.load(DECLARED, module)
    site.append([recalled("guest")])
    site.project()
    flip(site)
    assert site.append([merged("guest", "ann"), recalled("bob")]).accepted == 2
    site.project()
    assert {row["user_id"]: row["recalls"] for row in site.rows("tallies")} == {"ann": 2, "bob": 4}
    mend(site)
    assert site.rows("tallies", user_id="ann")[0]["recalls"] == 3


def test_what_waits_for_a_segment_outlasts_the_retention_and_the_loss_of_redis(site, trail, events):
    trail.deploy(lanes=1)
    site.take_over()
    flip(site)
    site.append([voided(events[3]), b"invalid"])
    trail.exhaust_retries()
    site.sql("UPDATE projection_engine.rejected SET rejected_at = now() - interval '1 year'")
    sweep.prune(site.service)
    site.service.broker.flushdb()
    assert site.json("rejected", "dismiss", "--all", status=1) == {"dismissed": 0, "closed": 0, "waiting": 1}
    assert len(site.json("rejected", "list")) == len(site.json("status")["damage"]) == 1
    mend(site)
    assert (trail.applied()["ann"], site.json("rejected", "list")) == ([events[1]["event_id"]], [])


def test_a_message_that_must_wait_when_the_segment_is_mended_gets_in_later(site, trail, events):
    trail.deploy(inline=True)
    site.take_over()
    site.project()
    flip(site)
    site.append([voided(events[3])])
    site.cli("pause", "trail")
    flip(site)
    sweep.maintain(site.service)
    assert len(site.json("rejected", "list")) == 1
    site.cli("resume", "trail")
    sweep.maintain(site.service)
    assert (trail.applied()["ann"], site.json("rejected", "list")) == ([events[1]["event_id"]], [])
