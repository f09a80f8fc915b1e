"""The relay's flow, with an append that the test can hold or fail. tests/workers/bridge has the real journal."""

import json
import time
from dataclasses import replace
from datetime import UTC, datetime
from threading import Event

import grpc
import pytest

from tasks.db.errors import Busy, Outage, Problem, TooSlow
from tasks.ingest import waiting
from tasks.ingest.intake import Appender
from tasks.ingest.waiting import Line
from tasks.pubsub import relay as relays
from tasks.pubsub import subscription as subscriptions
from tasks.pubsub.admin import set_up
from tasks.pubsub.publishing import send
from tasks.pubsub.relay import Relay
from tasks.pubsub.subscription import Subscription
from tests.events import event, recalled
from tests.site import ROOT, until

pytestmark = pytest.mark.filterwarnings("ignore:The return_immediately flag")


class Recorder:
    def __init__(self):
        self.batches = []
        self.line = Line()
        self.attempts = 0
        self.error = None
        self.open = Event()
        self.open.set()

    def append(self, messages, on_commit):
        self.attempts += 1
        self.open.wait()
        if self.error:
            raise self.error
        self.batches.append(messages)
        on_commit()

    @property
    def numbers(self):
        return [int(message.data) for batch in self.batches for message in batch]


@pytest.fixture
def journal():
    return Recorder()


@pytest.fixture
def start(journal):
    started = []

    def start(pubsub, batch_size=100, pull_size=1000, into=journal, **seconds):
        unhurried = {"bridge_behind": 600, "bridge_lease": 120, "bridge_last_pull": 30}  # However slow the machine.
        timing = replace(pubsub.timing, **unhurried | seconds)
        pubsub.settings = pubsub.settings_with(pubsub_max_messages=pull_size, timing=timing)
        started.append(Relay(Subscription(pubsub, pubsub.subscriptions[0]), into, batch_size, timing))
        started[-1].start()
        return started[-1]

    yield start
    journal.open.set()
    for relay in started:
        relay.stop()


@pytest.fixture
def backlog(pubsub):
    set_up(pubsub)
    return pubsub.double.subscriptions[pubsub.subscriptions[0]]


def publish(pubsub, numbers, key=""):
    send(pubsub, pubsub.topic, [{"data": b"%d" % number, "ordering_key": key} for number in numbers])


def test_messages_keep_their_attributes_and_publish_time(any_pubsub, journal, start):
    set_up(any_pubsub)
    before = datetime.now(UTC).replace(microsecond=0)
    send(any_pubsub, any_pubsub.topic, [{"data": b"1", "attributes": {"event_type": "T", "trace": "\u3042"}}])
    start(any_pubsub)
    until(lambda: journal.batches)
    [[message]] = journal.batches
    assert (message.data, message.attributes) == (b"1", {"event_type": "T", "trace": "\u3042"})
    assert before <= message.published_at <= datetime.now(UTC)


def test_each_keys_order_holds_across_pulls_and_batches(any_pubsub, journal, start):
    set_up(any_pubsub)
    for key in range(3):
        publish(any_pubsub, range(key, 150, 3), f"user {key}")
    start(any_pubsub, batch_size=7, pull_size=20)
    until(lambda: len(journal.numbers) >= 150)
    for key in range(3):
        assert [number for number in journal.numbers if number % 3 == key] == list(range(key, 150, 3))
    assert max(map(len, journal.batches)) == 7


def test_pulls_overlap_an_append_within_a_bound_and_acks_wait_for_the_commit(pubsub, backlog, journal, start):
    journal.open.clear()
    publish(pubsub, range(10))
    relay = start(pubsub, batch_size=30, pull_size=10)
    until(lambda: journal.attempts)
    publish(pubsub, range(10, 500))
    until(lambda: sum(len(one.messages) for one in relay._held()) >= 40)  # Leased ones may still be on their way.
    assert backlog.acked == 0
    relay.stop()
    journal.open.set()
    relay.drain()
    assert [len(batch) for batch in journal.batches[:2]] == [10, 30]
    pulled = len(journal.numbers)
    assert pulled <= 10 + 2 * 30  # The batch that waits, and the pulls that were outstanding when it filled.
    assert (sorted(journal.numbers), backlog.acked, backlog.leases) == (list(range(pulled)), pulled, {})


def test_small_slow_pulls_overlap_and_keep_each_keys_order(pubsub, backlog, journal, start, monkeypatch):
    for key in range(40):
        publish(pubsub, range(key, 1200, 40), f"user {key}")
    monkeypatch.setattr(pubsub.double, "latency", 0.02)
    monkeypatch.setattr(pubsub.double, "most", 10)
    relay, pulls = start(pubsub), []
    until(lambda: pulls.append(len(relay._pullers)) or len(journal.numbers) >= 1200)
    assert 1 < max(pulls) <= 100 / 10
    for key in range(40):
        assert [number for number in journal.numbers if number % 40 == key] == list(range(key, 1200, 40))


def test_a_backlogs_pulls_add_up_to_whole_batches(pubsub, backlog, journal, start):
    publish(pubsub, range(70))
    waits = {"bridge_behind": 0, "bridge_gather": 600, "bridge_next_pull": 600, "bridge_last_pull": 0.01}
    relay = start(pubsub, batch_size=30, pull_size=10, **waits)
    until(lambda: backlog.acked == 60 and len(backlog.leases) == 10)
    relay.stop()
    relay.drain()
    assert [len(batch) for batch in journal.batches] == [30, 30, 10]


@pytest.mark.parametrize("waits", [{"bridge_behind": 600, "bridge_next_pull": 600}, {"bridge_behind": 0}])
def test_fresh_messages_and_a_backlogs_last_wait_for_no_others(pubsub, backlog, journal, start, waits):
    publish(pubsub, range(3))
    start(pubsub, bridge_gather=600, **waits)
    until(lambda: journal.numbers == [0, 1, 2])


def test_large_messages_fill_the_buffer_by_their_bytes(pubsub, backlog, journal, start, monkeypatch):
    monkeypatch.setattr(relays, "MAX_WAITING_BYTES", 8)
    journal.open.clear()
    publish(pubsub, [1000])
    start(pubsub, pull_size=1, bridge_renewal=0.05)
    until(lambda: journal.attempts)
    publish(pubsub, range(1001, 1050))
    until(lambda: len(backlog.leases) >= 3 and pubsub.double.calls["ModifyAckDeadline"] >= 3)
    assert len(backlog.leases) == 3


def test_while_the_database_is_away_it_stops_pulling_and_keeps_its_leases(pubsub, backlog, journal, start):
    journal.error = Outage("PostgreSQL is away")
    publish(pubsub, [0])
    relay = start(pubsub, pull_size=1, bridge_renewal=0.05)
    until(lambda: relay.problem == "PostgreSQL is away")
    until(lambda: pubsub.double.calls["ModifyAckDeadline"] >= 2)
    first_deadline = backlog.leases[0]
    publish(pubsub, range(1, 20))
    until(lambda: journal.attempts >= 3 and backlog.leases[0] > first_deadline)
    assert len(backlog.leases) <= 2  # One more pull may have been under way.
    journal.error = None
    until(lambda: backlog.acked == 20)
    assert (journal.numbers, backlog.nacked, backlog.redelivered, relay.problem) == (list(range(20)), 0, 0, None)


def test_a_pull_gets_a_short_lease_at_once_whatever_the_ack_deadline(pubsub, backlog, journal, start):
    backlog.config.ack_deadline_seconds = 600
    journal.open.clear()
    start(pubsub, bridge_lease=300, bridge_renewal=299)
    publish(pubsub, [0])
    until(lambda: pubsub.double.calls["ModifyAckDeadline"])
    assert pubsub.double.unacked(pubsub.subscriptions[0]) == 1
    assert backlog.leases[0] <= time.monotonic() + 300


@pytest.mark.parametrize("kind", [Problem, Busy, TooSlow])
def test_an_append_that_fails_is_reported_and_tried_again(pubsub, backlog, journal, start, kind, caplog):
    journal.error = kind("one cause")
    publish(pubsub, [0])
    relay = start(pubsub)
    until(lambda: relay.problem == "one cause" or relay.crash)
    journal.error = kind("another cause")
    until(lambda: relay.problem == "another cause" or relay.crash)
    assert (relay.crash, backlog.acked) == (None, 0)
    journal.error = None
    until(lambda: backlog.acked == 1 and not relay.problem)
    assert [line.split(";")[0] for line in caplog.messages if "cause" in line] == ["one cause", "another cause"]


def publish_events(pubsub, *events):
    send(pubsub, pubsub.topic, [{"data": json.dumps(one).encode()} for one in events])


@pytest.fixture
def paused_rule(site):
    site.load(ROOT / "examples/handles.py")
    site.cli("pause", "handles")
    return Appender(site.service)


def test_only_what_waits_for_a_strict_rule_is_left_unacked_and_stays_leased(
    site, pubsub, backlog, start, paused_rule, monkeypatch
):
    monkeypatch.setattr(relays, "_MAX_HOLD_SECONDS", 0)
    relay = start(pubsub, into=paused_rule, bridge_renewal=0.05)
    sent = [event("HandleClaimed", user_id="ann", handle="neko"), recalled("bo"), recalled("ann"), recalled("cy")]
    for acked, pull in enumerate((sent[:2], sent[2:]), 1):
        publish_events(pubsub, *pull)
        until(lambda acked=acked: backlog.acked == acked)
    deadline = backlog.leases[2]
    until(lambda: backlog.leases[2] > deadline)
    assert (sorted(backlog.leases), relay.problem) == ([0, 2], None)
    assert "2 messages" in relay.unchecked and "handles must check it, and cannot now: it is paused" in relay.unchecked

    site.cli("resume", "handles")
    until(lambda: backlog.acked == 4)
    stored = site.sql("SELECT event_id FROM projection_engine.journal ORDER BY position")
    assert stored == [(sent[number]["event_id"],) for number in (1, 3, 0, 2)]
    assert (backlog.nacked, backlog.redelivered, relay.unchecked) == (0, 0, None)


def test_pulling_stops_while_too_many_wait(site, pubsub, backlog, start, paused_rule, monkeypatch):
    monkeypatch.setattr(waiting, "MAX_EVENTS", 2)
    publish_events(pubsub, *(event("HandleClaimed", user_id=f"user {n}", handle=f"h{n}") for n in range(12)))
    relay = start(pubsub, batch_size=1, pull_size=1, into=paused_rule, bridge_renewal=0.05)
    until(lambda: "it is paused" in (relay.problem or ""))
    renewals = pubsub.double.calls["ModifyAckDeadline"]
    until(lambda: pubsub.double.calls["ModifyAckDeadline"] > renewals + 5)
    assert len(backlog.leases) <= 4  # One more may have waited for the append, and one been on its way.
    site.cli("resume", "handles")
    until(lambda: backlog.acked == 12)


def test_a_misconfigured_bridge_leaves_its_messages_to_another(pubsub, backlog, journal, start):
    pubsub.double.ack_deadline, journal.error = 0.5, Problem("this process has the wrong calendar")
    relay = start(pubsub, bridge_renewal=0.02)
    publish(pubsub, [0])
    until(lambda: relay.problem)
    other = Subscription(pubsub, pubsub.subscriptions[0])
    until(lambda: other.pull(wait=False).messages)
    assert backlog.nacked == 0


def test_stopping_while_the_database_is_away_leaves_the_messages_unacked(pubsub, backlog, journal, start):
    journal.error = Outage("PostgreSQL is away")
    publish(pubsub, range(5))
    relay = start(pubsub, bridge_last_pull=0.01)
    until(lambda: relay.problem)
    relay.stop()
    relay.drain()
    assert (backlog.unacked, backlog.nacked, relay.crash) == (5, 0, None)


def test_it_goes_on_after_pubsub_was_away(pubsub, backlog, journal, start):
    publish(pubsub, [1])
    pubsub.double.stop()
    relay = start(pubsub)
    until(lambda: "Pub/Sub is not available" in (relay.problem or ""))
    pubsub.double.start()
    until(lambda: backlog.acked == 1)
    assert (journal.numbers, relay.problem) == ([1], None)


def test_an_idle_subscription_is_fine(pubsub, backlog, start, caplog):
    relay = start(pubsub, pubsub_pull=0.05)
    until(lambda: pubsub.double.calls["Pull"] >= 6)
    assert (relay.problem, caplog.messages) == (None, [])


def test_a_server_that_goes_silent_is_reported(pubsub, backlog, start):
    relay = start(pubsub, pubsub_pull=0.05, pubsub_call=0.2)
    until(lambda: relay.ever_pulled and not relay.problem)
    pubsub.double.frozen = True
    until(lambda: "Pub/Sub is not available" in (relay.problem or ""))


def test_a_failed_ack_costs_only_a_redelivery(pubsub, backlog, journal, start):
    pubsub.double.ack_deadline = 0.3
    pubsub.double.fail("Acknowledge", grpc.StatusCode.INVALID_ARGUMENT)
    publish(pubsub, [1, 2], "user")
    start(pubsub)
    until(lambda: backlog.acked == 2)
    assert journal.numbers[:4] == [1, 2, 1, 2]


def test_a_refused_ack_request_does_not_hold_back_the_others(pubsub, backlog, monkeypatch):
    monkeypatch.setattr(subscriptions, "_MAX_ACK_IDS", 2)
    publish(pubsub, range(6))
    subscription = Subscription(pubsub, pubsub.subscriptions[0])
    pubsub.double.fail("Acknowledge", grpc.StatusCode.INVALID_ARGUMENT)
    with pytest.raises(Problem, match="cannot ack on"):
        subscription.acknowledge(subscription.pull().ack_ids)
    assert backlog.acked == 4


def test_failing_acks_are_reported_until_one_succeeds(pubsub, backlog, start):
    pubsub.double.ack_deadline = 0.2
    pubsub.double.fail("Acknowledge", grpc.StatusCode.PERMISSION_DENIED, times=10_000)
    publish(pubsub, [1])
    relay = start(pubsub)
    until(lambda: "cannot ack on" in (relay.problem or ""))
    pubsub.double.fail("Acknowledge", grpc.StatusCode.PERMISSION_DENIED, times=0)
    until(lambda: backlog.acked == 1 and not relay.problem)


def test_an_unexpected_error_is_surfaced_and_nothing_is_acked(pubsub, backlog, journal, start):
    journal.error = RuntimeError("a bug")
    publish(pubsub, [1])
    relay = start(pubsub)
    until(lambda: relay.crash)
    assert (relay.crash, backlog.unacked) == (journal.error, 1)
