"""The bridge as a process, between the real client and the real journal."""

import json
import signal
from contextlib import contextmanager

import grpc
import msgspec
import pytest

from tasks.journal import entries
from tasks.pubsub.extension import PubSubExtension
from tasks.pubsub.publishing import send
from tests.events import recalled, simulated
from tests.site import until
from tests.workers.http.serving import answer, serving
from workers.local.stack.stack import PROJECTIONS

pytestmark = pytest.mark.slow

EVENTS = simulated(users=6, days=4)
FIRST, REST = EVENTS[: len(EVENTS) // 2], EVENTS[len(EVENTS) // 2 :]
_WAITS_FOR_A_LOCK = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
)


@pytest.fixture
def calm(new_site):
    """The tables that EVENTS give with no Pub/Sub and no fault."""
    site = new_site()
    site.append(map(msgspec.json.encode, EVENTS))
    site.project()
    return site.tables()


def join(site, pubsub, **subscription):
    """With options, the subscription is one that someone else made."""
    site.configure(**pubsub.env)
    if subscription:
        pubsub.publisher.create_topic(name=pubsub.topic)
        pubsub.subscriber.create_subscription(
            request={"name": pubsub.path("theirs"), "topic": pubsub.topic} | subscription
        )
        site.configure(PUBSUB_SUBSCRIPTION="theirs")
    else:
        site.cli("pubsub", "setup")


def publish(site, events, after=b""):
    (path := site.folder / "events.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(events) + after)
    site.cli("publish", path)


def start_bridge(site, **variables):
    return site.start("bridge", *PROJECTIONS, "bridge", **variables)


def arrived(site, events):
    until(lambda: entries.head(site.service.database) >= len({event["event_id"] for event in events}))


def projected(site):
    arrived(site, EVENTS)
    site.project()
    assert site.rows("projection_engine.dead_letters") == []
    return site.tables()


def says(bridge, words):
    until(lambda: words in bridge.log.read_text() or not bridge.running)
    assert bridge.running, bridge.log.read_text()


@contextmanager
def append_held_up(site):
    """Gives a function that waits until the bridge has pulled messages and is about to append them."""
    with site.connect().database.transaction(idle=90) as tx:
        tx.run("SELECT FROM projection_engine.head FOR UPDATE")
        yield lambda: until(lambda: site.value(_WAITS_FOR_A_LOCK))


@contextmanager
def away(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


def test_events_reach_the_tables_a_bad_message_is_kept_and_a_conflict_reaches_the_dlq_topic(site, any_pubsub, calm):
    join(site, any_pubsub)
    start_bridge(site)
    site.worker()
    publish(site, EVENTS, after=b"not json")
    arrived(site, EVENTS)
    conflict = msgspec.json.encode(EVENTS[-1] | {"occurred_at": "2020-01-01T00:00:00Z"})
    send(any_pubsub, any_pubsub.topic, [{"data": conflict, "attributes": {"trace": "t1"}}])
    [letter] = any_pubsub.receive("progress-events-dlq-monitoring", 1)
    assert (letter.data, letter.attributes["trace"]) == (conflict, "t1")
    assert "conflicts with an earlier event" in letter.attributes["dead_letter_reason"]
    site.cli("wait")
    assert site.tables() == calm
    assert [bytes(row["data"]) for row in until(lambda: site.rows("projection_engine.rejected"))] == [b"not json"]


@pytest.mark.parametrize("ordered", [True, False], ids=["ordered", "unordered"])
def test_kill_9_loses_and_doubles_nothing_on_someone_elses_subscription(site, any_pubsub, calm, ordered):
    join(site, any_pubsub, enable_message_ordering=ordered, ack_deadline_seconds=1)  # Neither server insists on 10.
    publish(site, FIRST)
    with append_held_up(site) as holds_messages:
        bridge = start_bridge(site, TIMING__BRIDGE_LEASE=1, TIMING__BRIDGE_RENEWAL=0.3)
        holds_messages()
        bridge.kill()
    publish(site, REST)
    bridge.start()
    assert projected(site) == calm


def test_what_a_killed_bridge_had_committed_but_not_acked_counts_once(site, pubsub, calm):
    join(site, pubsub)
    backlog = pubsub.double.subscriptions[pubsub.subscriptions[0]]
    pubsub.double.ack_deadline, pubsub.double.lose_acks = 1, 1.0
    publish(site, EVENTS)
    bridge = start_bridge(site)
    arrived(site, EVENTS)
    bridge.kill()
    pubsub.double.lose_acks = 0
    bridge.start()
    until(lambda: not pubsub.double.unacked(pubsub.subscriptions[0]))
    assert backlog.redelivered >= len(EVENTS)
    assert projected(site) == calm


def test_it_outlasts_each_of_its_services(site, pubsub, calm, postgres_server, redis_server):
    join(site, pubsub)
    third = len(EVENTS) // 3
    with away(postgres_server):
        bridge = start_bridge(site)
        says(bridge, "waiting for it")
    says(bridge, "pulling from")
    with away(postgres_server):
        publish(site, EVENTS[:third])
        says(bridge, "trying again until it works")
        assert pubsub.double.unacked(pubsub.subscriptions[0]) == third
    arrived(site, EVENTS[:third])
    with away(redis_server):
        publish(site, EVENTS[third : 2 * third])
        arrived(site, EVENTS[: 2 * third])
    with away(pubsub.double):
        says(bridge, "Pub/Sub is not available")
    publish(site, EVENTS[2 * third :])
    assert projected(site) == calm
    assert pubsub.double.subscriptions[pubsub.subscriptions[0]].nacked == 0
    assert "Traceback" not in bridge.log.read_text()


def test_an_append_that_is_refused_shows_in_status_and_health_and_loses_nothing(site, pubsub):
    join(site, pubsub)
    bridge = start_bridge(site)
    says(bridge, "pulling from")
    site.sql("ALTER TABLE projection_engine.head RENAME tallies TO renamed")
    send(pubsub, pubsub.topic, [{"data": json.dumps(recalled()).encode()}])
    cause, extension = 'column "tallies" does not exist', site.service.extension(PubSubExtension)
    until(lambda: cause in site.cli("status").stdout)
    # The bridge writes to Redis, which `status` reads, before it writes its heartbeat to PostgreSQL.
    until(lambda: any(cause in one.text for one in extension.report(site.service).findings))
    [finding] = extension.report(site.service).findings
    assert finding.verdict == "degraded" and cause in finding.text
    site.sql("ALTER TABLE projection_engine.head RENAME renamed TO tallies")
    until(lambda: entries.head(site.service.database) == 1 and "tallies" not in site.cli("status").stdout)
    assert bridge.running


def test_a_missing_subscription_ends_it_with_the_remedy(site, any_pubsub):
    said = site.run("bridge", status=1, **any_pubsub.env).stderr
    assert f"Error: cannot pull from {any_pubsub.subscriptions[0]}: it does not exist" in said
    assert "run `projections pubsub setup`" in said
    assert "Traceback" not in said


def test_a_missing_permission_ends_it_with_the_role(site, pubsub):
    join(site, pubsub)
    pubsub.double.fail("Pull", grpc.StatusCode.PERMISSION_DENIED, times=1000)
    assert "permission denied; grant this account roles/pubsub.subscriber" in site.run("bridge", status=1).stderr


def test_one_missing_subscription_is_reported_and_the_other_goes_on(site, pubsub):
    join(site, pubsub)
    start_bridge(site, PUBSUB_SUBSCRIPTION="gone,progress-projection")
    publish(site, FIRST)
    arrived(site, FIRST)
    until(lambda: len(site.rows("projection_engine.bridges")) == 2)
    problems = {report["subscription"]: report["problem"] for report in site.rows("projection_engine.bridges")}
    assert problems[pubsub.subscriptions[0]] is None
    assert "does not exist" in problems[pubsub.path("gone")]


def test_on_sigterm_it_appends_and_acks_what_it_holds(site, pubsub):
    join(site, pubsub)
    publish(site, EVENTS)
    with append_held_up(site) as holds_messages:
        bridge = start_bridge(site)
        holds_messages()
        bridge.signal_group(signal.SIGTERM)
        says(bridge, "stopping")
    until(lambda: not bridge.running)
    assert bridge.status == 0
    assert entries.head(site.service.database) == len({event["event_id"] for event in EVENTS})
    assert pubsub.double.unacked(pubsub.subscriptions[0]) == 0


def test_the_attribute_gives_the_type_of_an_event_that_has_none(site, pubsub):
    join(site, pubsub)
    event = recalled(quality=5)
    attributes = {"event_type": event.pop("event_type")}
    send(pubsub, pubsub.topic, [{"data": json.dumps(event).encode(), "attributes": attributes}])
    start_bridge(site)
    arrived(site, [event])
    site.project()
    assert site.value("SELECT recall_quality_5 FROM learning_stats_daily") == 1


def test_a_rejection_that_came_through_pub_sub_is_listed_with_its_bytes_and_attributes_and_can_be_retried(site, pubsub):
    join(site, pubsub)
    data = json.dumps({name: value for name, value in recalled(quality=9).items() if name != "event_type"}).encode()
    send(pubsub, pubsub.topic, [{"data": data, "attributes": {"event_type": "ItemRecalled"}}, {"data": b"\xff"}])
    site.start("bridge", *PROJECTIONS, "bridge")
    with serving(site) as api:
        until(lambda: answer(api.get("/api/rejected"))["total"] == 2)
        [listed] = answer(api.get("/api/rejected?user_id=ann&error=recall_quality"))["items"]
        shown = answer(api.get(f"/api/rejected/{listed['id']}"))
        assert (shown["data"].encode(), shown["attributes"]) == (data, {"event_type": "ItemRecalled"})
        assert answer(api.post("/api/rejected/retry", json={"all": True}))["rejected"] == 2
