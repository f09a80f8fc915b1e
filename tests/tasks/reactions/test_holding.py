"""A message waits while an event that may withdraw it is not applied, and keeps its id through a merge."""

from datetime import UTC, datetime

import pytest

from tests import alarms
from tests.alarms import alarm, happen, outside
from tests.events import merged, voided
from tests.readings import reasons

LATER = "2999-01-01T00:00:00Z"
FALL_DUE = "UPDATE projection_engine.planned SET at = now(), due_at = now()"


@pytest.fixture
def site(site):
    alarms.reset()
    site.configure(TIMING__LAG_DEGRADED=0.001)
    alarms.deploy(site, "notify", first_delay=60)
    return site


def merge_and_void():
    now = datetime.now(UTC).isoformat()
    return (merge := merged("guest", "ann") | {"occurred_at": now}), voided(merge, at=now)


@pytest.mark.parametrize("held", ["paused", "archived", "parked"])
def test_a_timer_waits_for_its_own_keys_events_alone_and_says_why(site, held):
    happen(site, alarm(rings=LATER), alarm("bo", rings=LATER))
    if held == "parked":
        site.sql("ALTER TABLE alarms ADD CONSTRAINT short CHECK (text <> 'too long')")
        happen(site, alarm(name="b", text="too long"))
    else:
        site.cli("pause", "alarms")
    happen(site, alarm(text="off"))
    if held == "archived":
        site.sql("UPDATE projection_engine.journal SET received_at = received_at - interval '1 hour'")
        site.cli("archive", "--days", 0)
        assert [one["lag_seconds"] >= 3600 for one in site.json("status")["projectors"] if one["name"] == "alarms"] == [
            True
        ]
    site.sql(FALL_DUE)
    site.react()
    cause = "a parked key" if held == "parked" else "events that alarms has yet to apply"
    [shown] = site.json("reactions", "show", "ann")
    assert (outside.sent, shown["state"], cause in shown["error"]) == (["bo a"], "held", True)
    assert reasons(site.service, f"ring holds back 1 message for {cause}") and cause in site.cli("status").output
    site.sql("ALTER TABLE alarms DROP CONSTRAINT IF EXISTS short; UPDATE projection_engine.parked SET retry_at = now()")
    site.cli("resume", "alarms")
    happen(site)
    assert "ann a" not in outside.sent and not reasons(site.service, "ring")


def test_a_timer_that_failed_is_not_tried_again_while_it_may_be_cancelled(site):
    outside.check = lambda _: 1 / 0
    happen(site, alarm(rings="2020-01-01T00:00:00Z"))
    outside.check = lambda _: None
    site.append([alarm(text="off")])
    site.cli("resume", "ring")
    site.react()
    assert outside.sent == []


def test_events_that_arrive_once_a_timer_is_due_do_not_hold_it(site):
    happen(site, alarm(rings=LATER))
    site.sql(FALL_DUE.replace("now()", "'2020-01-01T00:00:00Z'"))
    site.append([alarm(name="b")])
    site.react()
    assert outside.sent == ["ann a"]


def test_a_message_keeps_its_id_through_a_merge_and_after_an_unmerge_each_user_has_their_own(site):
    tried, (merge, void) = [], merge_and_void()
    outside.check = lambda one: tried.append((one.ordering_key, one.id)) or 1 / 0
    for events in ([alarm("guest")], [merge], [alarm()], [void]):
        happen(site, *events)
    outside.check = lambda one: tried.append((one.ordering_key, one.id))
    site.cli("resume", "ring")
    site.react()
    ring = site.service.registry.reactions["ring"]
    guest, ann = (ring.id_of(key, "a") for key in ("user:guest", "user:ann"))
    assert tried[:2] == [("user:guest", guest), ("user:ann", guest)]
    assert set(tried[2:]) == {("user:guest", guest), ("user:ann", ann)}
    assert (sorted(outside.sent), site.rows("projection_engine.attempted")) == (["ann a", "guest a"], [])


def test_an_unmerge_sends_nothing_again(site):
    merge, void = merge_and_void()
    for event in (alarm("guest", "before"), merge, alarm("guest", "during"), void, alarm("guest", "after")):
        happen(site, event)
    assert outside.sent == ["guest before", "ann during", "guest after"]


def test_a_merge_that_is_undone_before_it_is_applied_loses_no_message(site):
    merge, void = merge_and_void()
    site.append([alarm("guest")])
    site.project()
    site.append([merge])
    site.react()
    assert (outside.sent, bool(reasons(site.service, "for a merge that alarms has yet to apply"))) == ([], True)
    happen(site, void)
    assert outside.sent == ["guest a"]
