"""What a notify sends, when, and in which order."""

import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from threading import Event

import pytest

from models import Refused, RetryAfter
from tasks.db.errors import Problem
from tasks.outbox import calls
from tasks.reactions import planning, sending
from tasks.refold import rebuild_jobs, replay
from tests import alarms
from tests.alarms import alarm, happen, outside
from tests.events import merged, voided
from tests.readings import reasons
from tests.site import until


def after(seconds):
    return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()


def raising(error, when=lambda _: True):
    def check(thing):
        if when(thing):
            raise error

    return check


@pytest.fixture
def site(site):
    alarms.reset()
    alarms.deploy(site, "notify", first_delay=60)
    return site


def states(site, user="ann"):
    return {one["name"]: one["state"] for one in site.json("reactions", "show", user)}


def test_a_name_is_sent_once_for_a_key_whatever_happens_to_its_row(site):
    happen(site, first := alarm(), alarm("bo"))
    for event in (alarm(text="changed"), alarm(text="off"), alarm(), voided(first)):
        happen(site, event)
    assert (sorted(outside.sent), states(site)) == (["ann a", "bo a"], {"a": "sent"})


def test_a_first_deployment_passes_over_history_but_keeps_timers_to_come(new_site, monkeypatch):
    monkeypatch.setattr(planning, "STATES_AT_A_TIME", 2)
    alarms.reset()
    site = new_site()
    site.load("tests.alarms")
    happen(site, alarm(), alarm(name="b", rings=after(-60)), alarm(name="c", rings=after(600)), alarm("bo"))
    alarms.deploy(site, "notify")
    happen(site, alarm("bo", text="changed"), alarm(name="d"))
    assert outside.sent == ["ann d"]
    assert states(site) == {"a": "passed", "b": "passed", "c": "planned", "d": "sent"}


def test_a_projector_that_is_deployed_with_its_notify_sends_nothing_for_the_journal_so_far(new_site):
    alarms.reset()
    site = new_site()
    site.append([alarm()])
    alarms.deploy(site, "notify")
    happen(site, alarm(name="b"))
    assert states(site) == {"a": "passed", "b": "sent"}


def test_a_rebuild_sends_nothing_and_loses_nothing_that_waits(site):
    site.cli("pause", "ring")
    happen(site, alarm(), alarm(name="b"))
    site.sql("DELETE FROM alarms WHERE name = 'b'; UPDATE alarms SET text = 'damaged'")
    rebuild_jobs.request(site.service, ["alarms"])
    site.project()
    site.cli("resume", "ring")
    site.react()
    assert states(site) == {"a": "sent", "b": "passed"}


def test_a_timer_is_moved_withdrawn_sent_or_expired(site):
    happen(site, *(alarm(name=name, rings=after(600)) for name in "abc"), alarm(name="old", ends=after(-1)))
    site.cli("pause", "ring")
    happen(site, alarm(name="a", rings=after(-1)), alarm(name="b", text="off"), alarm(name="d", ends=after(600)))
    site.sql("UPDATE projection_engine.planned SET until = now() WHERE name = 'd'")
    assert outside.sent == []
    site.cli("resume", "ring")
    site.react()
    assert (outside.sent, states(site)) == (["ann a"], {"a": "sent", "c": "planned", "d": "expired"})


def test_a_timer_waits_for_an_earlier_event_that_is_not_applied_yet(site):
    happen(site, alarm(rings=after(600)))
    site.append([alarm(text="off")])
    site.sql("UPDATE projection_engine.planned SET at = now(), due_at = now()")
    site.react()
    assert states(site) == {"a": "held"}
    happen(site)
    assert (outside.sent, states(site)) == ([], {})


def test_a_failing_message_holds_back_only_its_own_key_and_shows_without_naming_it(site):
    outside.check = raising(ValueError("ann has no address"), lambda one: one.body == "bad")
    happen(site, alarm(text="bad"), alarm(name="b"), alarm("bo"))
    happen(site, alarm(name="c"), alarm("cy"))
    assert (outside.sent, states(site)) == (["bo a", "cy a"], {"a": "failing", "b": "due", "c": "due"})
    [reason] = reasons(site.service, "ring is")
    assert reason.startswith("the reaction ring is failing, with 3 waiting") and reason.endswith(": ValueError")
    assert "ann has no address" in site.cli("reactions", "show", "ann").output
    assert "ring is failing" in site.cli("status").output
    outside.check = lambda _: None
    site.cli("resume", "ring")
    site.react()
    assert outside.sent[2:] == ["ann a", "ann b", "ann c"]


def test_order_holds_for_a_key_whose_retry_is_not_in_the_round(site, monkeypatch):
    outside.check = raising(ValueError())
    happen(site, *(alarm(user) for user in "xyz"))
    outside.check = lambda _: None
    monkeypatch.setattr(sending, "MESSAGES_AT_A_TIME", 1)
    site.cli("resume", "ring")
    happen(site, *(alarm(user, "b") for user in "zyx"))
    assert sorted(outside.sent, key=lambda one: one[0]) == [f"{user} {name}" for user in "xyz" for name in "ab"]


def test_a_receiver_that_is_down_is_tried_with_a_few_and_then_left_alone(site):
    tried = []
    outside.check = raising(OSError(), lambda one: not tried.append(one))
    happen(site, *(alarm(f"u{number}") for number in range(100)))
    site.react()
    assert 8 <= len(tried) < 16
    assert site.json("reactions")[0]["waiting"] == 100


def test_a_pause_that_the_receiver_asks_for_holds_every_key(site):
    outside.check = raising(RetryAfter(600), lambda one: one.ordering_key == "user:ann")
    happen(site, alarm())
    happen(site, alarm("bo"))
    assert outside.sent == []
    assert site.value("SELECT retry_at > now() + interval '590 s' FROM projection_engine.sinks")


def test_a_call_that_hangs_is_given_up_and_their_number_is_bounded(site, monkeypatch):
    monkeypatch.setattr(calls, "MOST_LEFT_BEHIND", 1)
    alarms.deploy(site, "notify", time_limit=0.05, first_delay=60)
    released = Event()
    outside.check = lambda _: released.wait()
    happen(site, alarm())
    assert site.json("reactions")[0]["cause"] == "the receiver did not answer within 0.05 s"
    site.cli("resume", "ring")
    site.react()
    assert "have not returned" in site.json("reactions")[0]["cause"]
    released.set()
    until(lambda: site.cli("resume", "ring") and not site.react() and states(site) == {"a": "sent"})


def test_a_refused_message_is_a_dead_letter_to_retry_or_discard(site):
    outside.check = raising(Refused("no such user"), lambda one: one.name != "c")
    happen(site, *(alarm(name=name, text=name) for name in "abc"))
    for user in ("bo", "cy"):
        happen(site, alarm(user, "c"))
    first, second = site.json("dlq", "list", "--projector", "ring")
    assert (outside.sent, first["error"]) == (["bo c", "cy c", "ann c"], "Refused: no such user")
    assert site.json("dlq", "show", first["id"])["data"] == '"a"'
    assert not replay.replay(site.service, dead_letter_id=first["id"])["ok"]
    outside.check = lambda _: None
    assert replay.replay(site.service, dead_letter_id=first["id"])["ok"]
    replay.discard(site.service, second["id"])
    happen(site, alarm(name="b", text="again"))
    assert states(site) == {"a": "sent", "b": "discarded", "c": "sent"}
    assert [one["state"] for one in site.json("dlq", "list", "--state", "all")] == ["resolved", "discarded"]


@pytest.mark.parametrize("by", ["retry", "change"])
def test_a_row_on_which_messages_fails_is_a_dead_letter_and_its_news_is_not_lost(site, by, caplog):
    outside.broken = raising(KeyError("bug"), lambda row: row.user_id == "ann")
    happen(site, alarm(), alarm("bo"))
    happen(site, alarm(text="later"))
    [letter] = site.json("dlq", "list")
    assert (outside.sent, letter["error"]) == (["bo a"], "KeyError: 'bug'")
    assert re.search(r"failed on a row \(\w+\.py, line \d+\)", caplog.text)
    outside.broken = lambda _: None
    if by == "retry":
        assert replay.replay(site.service, dead_letter_id=letter["id"])["ok"]
    happen(site, *[alarm(text="fixed")] * (by == "change"))
    assert (outside.sent, site.json("dlq", "list")) == (["bo a", "ann a"], [])


def test_after_a_merge_what_either_user_was_sent_counts_as_sent(site):
    happen(site, alarm("guest"), alarm("guest", "b", rings=after(600)))
    happen(site, merged("guest", "ann"))
    assert outside.sent == ["guest a"]
    shown = {(one["ordering_key"], one["name"], one["state"]) for one in site.json("reactions", "show", "ann")}
    assert shown == {("user:guest", "a", "sent"), ("user:ann", "a", "passed"), ("user:ann", "b", "planned")}


def test_an_export_has_the_messages_and_an_erasure_leaves_none_even_where_the_notify_is_not_loaded(site):
    outside.check = raising(Refused("no"), lambda one: one.name == "c")
    happen(site, alarm(), alarm(name="b", rings=after(600)), alarm(name="c"), alarm("bo", rings=after(600)))
    happen(site, alarm("cy"))
    assert states(site)["c"] == "dead"
    site.append([alarm(name="d")])
    site.project()
    assert '"planned"' in site.cli("export", "ann").output
    site.configure(PROJECTOR_MODULES="")
    site.cli("erase", "ann", "--yes")
    for table in ("row_states", "planned", "settled", "dead_letters"):
        assert site.rows(f"projection_engine.{table}", ordering_key="user:ann") == []
    assert states(site, "bo") == {"a": "planned"}


def test_a_new_version_fences_the_old_one_and_a_reaction_can_be_retired(site):
    old = site.service
    alarms.deploy(site, "notify", version=2)
    site.append([alarm()])
    site.project()
    site.react(old)
    assert outside.sent == [] and "but this code has version 1" in site.cli("status").output
    assert "still declared" in site.cli("reactions", "retire", "ring", "--yes", status=1).output
    site.load("tests.alarms")
    assert site.json("reactions")[0]["state"] == "not_declared"
    site.cli("reactions", "retire", "ring", "--yes")
    happen(site, alarm("bo"))
    assert (site.json("reactions"), site.rows("projection_engine.row_states")) == ([], [])


def test_a_missing_trigger_shows_and_migrate_restores_it(site):
    site.sql("ALTER TABLE alarms DISABLE TRIGGER USER")
    assert reasons(site.service, "trigger that feeds ring is missing")
    site.cli("migrate")
    happen(site, alarm())
    assert outside.sent == ["ann a"]


def test_a_state_that_no_longer_fits_its_row_class_holds_up_no_other(site):
    site.sql("ALTER TABLE alarms ALTER text DROP NOT NULL; INSERT INTO alarms VALUES ('old', 'a', NULL, NULL, NULL)")
    happen(site, alarm())
    assert (outside.sent, [one["ordering_key"] for one in site.json("dlq", "list")]) == (["ann a"], ["user:old"])


def test_order_holds_after_the_process_died_while_sending(site, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(calls.Calls, "run", lambda *_: raising(Problem("as if killed"))(None))
        happen(site, alarm(), alarm(name="b"))
    site.react()
    outside.check = raising(OSError(), lambda one: one.name == "a")
    site.cli("resume", "ring")
    for _ in range(2):
        site.react()
        site.sql("UPDATE projection_engine.sinks SET retry_at = now()")
    assert outside.sent == []


def test_a_keys_messages_go_in_the_order_in_which_its_rows_called_for_them(site):
    happen(site, alarm(name="x", rings=after(600)))
    for event in (alarm(name="x", rings=after(700)), alarm(name="first"), alarm(name="x")):
        site.append([event])
        site.project()
    site.react()
    assert outside.sent == ["ann first", "ann x"]


def test_one_key_that_keeps_failing_is_no_outage(site):
    outside.check = raising(OSError(), lambda one: one.ordering_key == "user:ann")
    happen(site, alarm())
    happen(site, alarm("bo"))
    assert outside.sent == ["bo a"]


def test_retrying_a_dead_letter_does_not_end_a_pause_that_the_receiver_asked_for(site):
    for user, error in (("ann", Refused("no")), ("cy", Refused("no")), ("bo", RetryAfter(600))):
        outside.check = raising(error, lambda one: one.ordering_key != "user:cy")
        happen(site, alarm(user))
    outside.check = lambda _: None
    replay.replay(site.service, dead_letter_id=site.json("dlq", "list")[0]["id"])
    site.react()
    assert outside.sent == ["cy a", "ann a"]


def test_the_lock_outlasts_a_whole_slice_of_calls(site):
    alarms.deploy(site, "notify", time_limit=30)
    site.configure(TIMING__TASK_SLICE=600, FROZEN_AFTER_SECONDS=1)
    allowed, holder = [], "SELECT query FROM pg_stat_activity JOIN pg_locks USING (pid) WHERE locktype = 'advisory'"
    outside.check = lambda _: allowed.extend(re.findall(r"session_timeout = (\d+)", site.value(holder)))
    happen(site, alarm())
    [milliseconds] = allowed
    assert int(milliseconds) > (600 + 30) * 1000


def test_with_the_shortest_slice_and_run_each_task_sends_something_and_asks_for_another(site):
    site.configure(TIMING__TASK_SLICE=0, TIMING__REACTION_RUN=0.001)
    site.append([alarm(name=name) for name in "abc"])
    site.project()
    for sent in (1, 2, 3):
        woken = []
        site.react(replace(site.service, wake=woken.extend))
        assert (len(outside.sent), "projections.deliver" in [one.task for one in woken]) == (sent, True)
