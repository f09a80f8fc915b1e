"""Create the topics and subscriptions, and rewind the subscriptions."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from google.api_core.exceptions import AlreadyExists, NotFound
from google.pubsub_v1 import Subscription, Topic

from tasks.db.errors import Problem
from tasks.pubsub.client import PubSub, explained, retrying
from tasks.pubsub.subscription import Subscription as Puller

ACK_DEADLINE_SECONDS = 10  # The shortest that Pub/Sub allows. It applies until the bridge leases what it has pulled.
RETENTION = timedelta(days=7)
DEAD_LETTER_RETENTION = timedelta(days=30)
MONITORING_ACK_DEADLINE_SECONDS = 300
_ROLE = "roles/pubsub.editor"

# The settings that `set_up` compares, each with a function that formats its value.
_Aspects = dict[str, Callable[[Any], str]]
_TOPIC_ASPECTS: _Aspects = {"retention": lambda topic: _days(topic.message_retention_duration)}
_NOT_PULLED = {"push_config": "push", "bigquery_config": "BigQuery", "cloud_storage_config": "Cloud Storage"}
_SUBSCRIPTION_ASPECTS: _Aspects = {
    "topic": lambda it: str(it.topic),
    "delivery": lambda it: next((kind for field, kind in _NOT_PULLED.items() if getattr(it, field)), "pull"),
    "exactly-once delivery": lambda it: "on" if it.enable_exactly_once_delivery else "off",
    "dead-letter policy": lambda it: "set" if it.dead_letter_policy.dead_letter_topic else "unset",
    "filter": lambda it: it.filter or "none",
    "ordering": lambda it: "on" if it.enable_message_ordering else "off",
    "ack deadline": lambda it: f"{it.ack_deadline_seconds} s",
    "keeping acked messages": lambda it: "on" if it.retain_acked_messages else "off",
    "retention": lambda it: _days(it.message_retention_duration),
    "expiry": lambda it: _days(it.expiration_policy.ttl, zero="never"),
}
_WHY_IT_MATTERS = {
    "exactly-once delivery": " (the journal drops duplicates anyway, and late acks will be refused)",
    "dead-letter policy": " (a message that Pub/Sub forwards after repeated redeliveries never reaches the journal)",
}


def set_up(pubsub: PubSub) -> list[str]:
    """Create what is missing and change nothing that exists. Returns a line about each topic and subscription."""
    project, _, name = pubsub.dead_letter_topic.partition("/topics/")
    events = {
        "topic": pubsub.topic,
        "enable_message_ordering": True,
        "ack_deadline_seconds": ACK_DEADLINE_SECONDS,
        "retain_acked_messages": True,
        "message_retention_duration": RETENTION,
        "expiration_policy": {},  # Present but empty means never; absent would mean after 31 idle days.
    }
    monitoring = Subscription(
        name=f"{project}/subscriptions/{name}-monitoring",
        topic=pubsub.dead_letter_topic,
        ack_deadline_seconds=MONITORING_ACK_DEADLINE_SECONDS,
        message_retention_duration=RETENTION,
        expiration_policy={},
    )
    subscriptions = [Subscription(name=path, **events) for path in pubsub.named_subscriptions]
    dead_letters = Topic(name=pubsub.dead_letter_topic, message_retention_duration=DEAD_LETTER_RETENTION)
    ensure = partial(_ensure, retrying(pubsub.timing))
    return [
        ensure(pubsub.publisher, "topic", Topic(name=pubsub.topic), {}),
        *(ensure(pubsub.subscriber, "subscription", wanted, _SUBSCRIPTION_ASPECTS) for wanted in subscriptions),
        ensure(pubsub.publisher, "topic", dead_letters, _TOPIC_ASPECTS),
        ensure(pubsub.subscriber, "subscription", monitoring, _SUBSCRIPTION_ASPECTS),
    ]


def _ensure(options: dict[str, Any], client: Any, kind: str, wanted: Any, aspects: _Aspects) -> str:
    """Get before create, so that an account without permission to create can use an existing resource."""
    with explained("set up", wanted.name, _ROLE):
        try:
            found = getattr(client, f"get_{kind}")(request={kind: wanted.name}, **options)
        except NotFound:
            try:
                getattr(client, f"create_{kind}")(request=wanted, **options)
            except AlreadyExists:
                return f"{wanted.name}: exists"
            return f"{wanted.name}: created"
    differences = [
        f"{aspect} is {read(found)}, not {read(wanted)}{_WHY_IT_MATTERS.get(aspect, '')}"
        for aspect, read in aspects.items()
        if read(found) != read(wanted)
    ]
    return f"{wanted.name}: exists" + (f" and is left as it is, but {'; '.join(differences)}" if differences else "")


def _days(duration: timedelta | None, zero: str = "none") -> str:
    return f"{duration / timedelta(days=1):g} days" if duration else zero


def seek(pubsub: PubSub, time: datetime) -> Iterator[str]:
    """Have everything published since `time` delivered again. Returns a line about each subscription."""
    now, options = datetime.now(UTC), retrying(pubsub.timing)
    if time > now:
        raise Problem(f"{time.isoformat()} is in the future; seeking there would discard every waiting message")
    retention = dict[str, timedelta]()
    for path in pubsub.subscriptions:
        with explained("seek", path, _ROLE):
            found = pubsub.subscriber.get_subscription(request={"subscription": path}, **options)
            if not (kept := _acked_retention(found)):
                raise Problem(f"{path} keeps no acked messages, nor does its topic, so a seek can bring nothing back")
            if not any(getattr(found, field) for field in _NOT_PULLED):
                _refuse_to_discard(Puller(pubsub, path), time)
        retention[path] = kept
    for path, kept in retention.items():
        with explained("seek", path, _ROLE):
            pubsub.subscriber.seek(request={"subscription": path, "time": time}, **options)
        shortfall = f", but only the last {_days(kept)} are kept" if time < now - kept else ""
        yield f"{path}: delivering again from {time.isoformat()}{shortfall}"


def _refuse_to_discard(subscription: Puller, time: datetime) -> None:
    """A seek acks every older message. Pub/Sub cannot list the waiting ones, so a trial pull samples them."""
    delivery = subscription.pull()  # A pull that does not wait may come back empty despite a backlog.
    with suppress(Problem):  # The leases also end by themselves.
        subscription.extend(delivery.ack_ids, 0)
    oldest = min((message.published_at or time for message in delivery.messages), default=time)
    if oldest < time:
        raise Problem(
            f"{subscription.path} still holds a message from {oldest.isoformat()}, which the seek would discard; "
            "seek to an earlier time, or let the bridge catch up first"
        )


def _acked_retention(subscription: Any) -> timedelta:
    """How far back acked messages are kept."""
    own = subscription.message_retention_duration if subscription.retain_acked_messages else None
    return max(own or timedelta(), subscription.topic_message_retention_duration or timedelta())
