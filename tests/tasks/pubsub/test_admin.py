from datetime import UTC, datetime, timedelta

import grpc
import pytest

from tasks.db.errors import NotFound, Outage, Problem
from tasks.pubsub.admin import seek, set_up
from tasks.pubsub.client import PubSub
from tasks.pubsub.publishing import send

pytestmark = pytest.mark.filterwarnings("ignore:The return_immediately flag")


def described(pubsub, name):
    return pubsub.subscriber.get_subscription(subscription=pubsub.path(name))


def test_setup_makes_an_ordered_subscription_that_never_expires_and_keeps_a_week(any_pubsub):
    set_up(any_pubsub)
    made = described(any_pubsub, "progress-projection")
    assert made.topic.endswith("/topics/progress-events")
    assert made.enable_message_ordering and made.retain_acked_messages
    assert made.message_retention_duration == timedelta(days=7)
    assert not made.expiration_policy.ttl


def test_setup_makes_the_dead_letter_topic_and_its_subscription(any_pubsub):
    set_up(any_pubsub)
    monitoring = described(any_pubsub, "progress-events-dlq-monitoring")
    assert monitoring.topic.endswith("/topics/progress-events-dlq")
    assert monitoring.ack_deadline_seconds == 300
    assert any_pubsub.publisher.get_topic(topic=monitoring.topic).message_retention_duration == timedelta(days=30)


def test_setup_twice_changes_nothing(any_pubsub):
    assert [line.split(": ")[1] for line in set_up(any_pubsub)] == ["created"] * 4
    assert [line.split(": ")[1] for line in set_up(any_pubsub)] == ["exists"] * 4


def test_setup_says_where_someone_elses_subscription_differs(any_pubsub):
    any_pubsub.publisher.create_topic(name=any_pubsub.topic)
    any_pubsub.subscriber.create_subscription(name=any_pubsub.subscriptions[0], topic=any_pubsub.topic)
    line = set_up(any_pubsub)[1]
    assert "ordering is off, not on" in line
    assert "keeping acked messages is off, not on" in line
    assert not described(any_pubsub, "progress-projection").enable_message_ordering


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"enable_exactly_once_delivery": True}, "exactly-once delivery is on, not off (the journal drops duplicates"),
        ({"dead_letter_policy": {"dead_letter_topic": "t"}}, "dead-letter policy is set, not unset (a message that"),
        ({"bigquery_config": {"table": "t"}}, "delivery is BigQuery, not pull"),
        ({"cloud_storage_config": {"bucket": "b"}}, "delivery is Cloud Storage, not pull"),
        ({"push_config": {"push_endpoint": "e"}}, "delivery is push, not pull"),
    ],
)
def test_setup_names_a_setting_that_does_not_suit_the_bridge(pubsub, setting, words):
    pubsub.publisher.create_topic(name=pubsub.topic)
    pubsub.subscriber.create_subscription(request={"name": pubsub.subscriptions[0], "topic": pubsub.topic} | setting)
    assert words in set_up(pubsub)[1]


def test_setup_rides_out_a_short_outage(pubsub):
    pubsub.double.fail("CreateSubscription", grpc.StatusCode.UNAVAILABLE, times=2)
    set_up(pubsub)
    assert len(pubsub.double.subscriptions) == 2


def test_a_long_outage_is_named(pubsub):
    pubsub.settings = pubsub.settings_with(timing={"pubsub_retry": 0.1})
    pubsub.double.stop()
    with pytest.raises(Outage, match=r"cannot set up .*/progress-events: Pub/Sub is not available"):
        set_up(pubsub)


def test_a_missing_permission_names_the_role(pubsub):
    pubsub.double.fail("CreateTopic", grpc.StatusCode.PERMISSION_DENIED)
    with pytest.raises(Problem, match=r"permission denied; grant this account roles/pubsub\.editor"):
        set_up(pubsub)


def test_only_short_names_need_a_project(pubsub):
    settings = pubsub.settings_with(pubsub_project_id=None, pubsub_subscription="projects/a/subscriptions/b")
    with PubSub(settings) as unplaced:
        assert unplaced.subscriptions == ["projects/a/subscriptions/b"]
        with pytest.raises(Problem, match="PUBSUB_PROJECT_ID is not set"):
            set_up(unplaced)


def test_a_missing_key_file_is_named(pubsub, monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    with pytest.raises(Problem, match=r"no usable Google credentials.*key\.json"):
        PubSub(pubsub.settings_with(pubsub_emulator_host=None))


def test_seek_delivers_again_from_the_time(pubsub):
    pubsub.double.idle_seconds = 0.05
    set_up(pubsub)
    send(pubsub, pubsub.topic, [{"data": b"before"}])
    since = datetime.now(UTC)
    send(pubsub, pubsub.topic, [{"data": b"after"}])
    pubsub.receive("progress-projection", 2)
    list(seek(pubsub, since))
    assert [message.data for message in pubsub.receive("progress-projection", 1)] == [b"after"]


def test_seek_says_when_the_time_is_past_what_is_kept(pubsub):
    pubsub.double.idle_seconds = 0.05
    set_up(pubsub)
    [line] = seek(pubsub, datetime.now(UTC) - timedelta(days=8))
    assert line.endswith("but only the last 7 days are kept")


def test_seek_refuses_where_it_could_only_lose_messages(pubsub):
    with pytest.raises(NotFound, match="does not exist"):
        list(seek(pubsub, datetime.now(UTC)))
    pubsub.publisher.create_topic(name=pubsub.topic)
    pubsub.subscriber.create_subscription(name=pubsub.subscriptions[0], topic=pubsub.topic)
    with pytest.raises(Problem, match="keeps no acked messages"):
        list(seek(pubsub, datetime.now(UTC)))
    with pytest.raises(Problem, match="in the future"):
        list(seek(pubsub, datetime.now(UTC) + timedelta(hours=1)))
    assert pubsub.double.calls["Seek"] == 0


def test_seek_refuses_to_discard_a_message_that_still_waits(pubsub):
    pubsub.double.empty_unless_waiting = True
    set_up(pubsub)
    send(pubsub, pubsub.topic, [{"data": b"not in the journal yet"}])
    with pytest.raises(Problem, match="would discard"):
        list(seek(pubsub, datetime.now(UTC)))
    assert [message.data for message in pubsub.receive("progress-projection", 1)] == [b"not in the journal yet"]


def test_seek_moves_no_subscription_if_a_later_one_is_refused(pubsub):
    pubsub.double.idle_seconds = 0.05
    set_up(pubsub)
    with PubSub(pubsub.settings_with(pubsub_subscription="progress-projection,missing")) as both:
        with pytest.raises(NotFound, match="missing"):
            list(seek(both, datetime.now(UTC)))
        assert pubsub.double.calls["Seek"] == 0


def test_none_is_not_taken_for_the_name_of_a_subscription(pubsub):
    with PubSub(pubsub.settings_with(pubsub_subscription="none")) as push_only:
        created = [line.partition(": ")[0].rpartition("/")[2] for line in set_up(push_only)]
        assert created == ["progress-events", "progress-events-dlq", "progress-events-dlq-monitoring"]
        with pytest.raises(Problem, match="names no subscription"):
            list(seek(push_only, datetime.now(UTC)))
