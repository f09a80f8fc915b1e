"""A conflict on an event_id makes the letters here."""

import json
from dataclasses import replace

import grpc
import pytest

from models.events.message import Message
from tasks.ingest import intake
from tasks.operations import sweep
from tasks.outbox import waking
from tasks.pubsub.admin import set_up
from tasks.pubsub.extension import TOPIC, PubSubExtension
from tests.events import recalled
from tests.payments import buy
from tests.searching import holding

MONITORING = "progress-events-dlq-monitoring"


def publish_dead_letters(service):
    return waking.flush(service, *service.extension(PubSubExtension).destinations(service))


def join(site, pubsub):
    set_up(pubsub)
    site.configure(**pubsub.env)


def conflict(site, attributes=None, **fields):
    first = recalled(quality=1)
    second = json.dumps(first | {"recall_quality": 2} | fields).encode()
    site.append([first])
    intake.append(site.service, [Message(second, attributes)])
    return second


def test_a_letter_goes_once_with_its_data_its_attributes_and_the_reason(site, any_pubsub):
    join(site, any_pubsub)
    data = conflict(site, {"event_type": "ItemRecalled", "trace": "あ"})
    assert [publish_dead_letters(site.service), publish_dead_letters(site.service)] == [1, 0]
    [message], [letter] = any_pubsub.receive(MONITORING, 1), site.rows("projection_engine.dead_letters")
    assert message.data == data
    assert dict(message.attributes) == {
        "event_type": "ItemRecalled",
        "trace": "あ",
        "dead_letter_id": str(letter["id"]),
        "dead_letter_reason": letter["error"],
    }


def test_attributes_are_fitted_to_pubsubs_limits(site, pubsub):
    join(site, pubsub)
    unfit = {"googclient_deliveryattempt": "3", "dead_letter_id": "old", "n" * 257: ""}
    conflict(site, unfit | {f"a{number}": "x" for number in range(99)} | {"event_type": "ItemRecalled"})
    site.sql("UPDATE projection_engine.dead_letters SET projector = 'stats', error = %s", ["猫" * 1000])
    publish_dead_letters(site.service)
    [message] = pubsub.receive(MONITORING, 1)
    assert len(message.attributes) == 100
    assert {name: value for name, value in message.attributes.items() if value != "x"} == {
        "event_type": "ItemRecalled",
        "dead_letter_id": "1",
        "dead_letter_projector": "stats",
        "dead_letter_reason": "猫" * 341,
    }


def test_the_largest_events_go_whole_however_many_wait(site, pubsub):
    join(site, pubsub)
    attributes = {f"{number:0256}": "v" * 1024 for number in range(100)}
    sent = [conflict(site, attributes, padding="x" * 999_000) for _ in range(11)]
    while publish_dead_letters(site.service):
        pass
    assert [message.data for message in pubsub.receive(MONITORING, 11)] == sent
    assert pubsub.double.calls["Publish"] == 2


def test_a_letter_that_pubsub_refuses_goes_as_a_notice_and_blocks_no_other(site, pubsub):
    join(site, pubsub)
    sent = [conflict(site) for _ in range(3)]
    pubsub.double.fail("Publish", grpc.StatusCode.INVALID_ARGUMENT, times=2)  # All three together, then the first.
    assert publish_dead_letters(site.service) == 3
    messages = pubsub.receive(MONITORING, 3)
    assert [message.data for message in messages] == [b"", *sent[1:]]
    assert ["dead_letter_refused" in message.attributes for message in messages] == [True, False, False]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (grpc.StatusCode.UNAVAILABLE, "Pub/Sub is not available"),
        (grpc.StatusCode.NOT_FOUND, "run `projections pubsub setup`"),
        (grpc.StatusCode.INVALID_ARGUMENT, "cannot publish to"),
    ],
)
def test_letters_wait_while_the_topic_takes_nothing(site, pubsub, code, words):
    join(site, pubsub)
    data = conflict(site)
    pubsub.double.fail("Publish", code, times=100)
    assert publish_dead_letters(site.service) == 0
    assert words in waking.failures(site.service)[0]
    pubsub.double.fail("Publish", code, times=0)
    assert publish_dead_letters(site.service) == 1
    assert pubsub.receive(MONITORING, 1)[0].data == data


def test_only_one_process_waits_for_the_topic(site, pubsub):
    join(site, pubsub)
    conflict(site)
    with site.connect().database.transaction() as other:
        other.advisory_lock(TOPIC)
        assert publish_dead_letters(site.service) == 0
    assert publish_dead_letters(site.service) == 1


def test_full_paths_without_a_project_id_count_as_pubsub(site):
    woken, service = [], site.connect(PUBSUB_SUBSCRIPTION="projects/p/subscriptions/s")
    conflict(site)
    sweep.maintain(replace(service, wake=woken.extend))
    assert [work.arguments for work in woken] == [{"destination": TOPIC}]


def test_personal_fields_stay_behind(site, pubsub):
    join(site, pubsub)
    site.load("tests.payments", LEARNING_MODELS="false")
    email, first = "ann@example.com", buy("bo", note="refuse", email="bo@example.com")
    site.append([first])
    site.project()
    site.react()
    site.append([buy("cy")])
    site.project()
    site.react()
    wrapped = {"event_type": "Bought", "data": buy(cents=13, mail=email) | {"event_type": None}}
    intake.append(site.service, [Message(json.dumps(wrapped).encode(), {"reply_to": email, "trace": "t1"})])
    site.append([first | {"cents": 6}])
    site.project()
    site.sql("UPDATE projection_engine.dead_letters SET state = 'dead'")
    assert publish_dead_letters(site.service) == 3
    found = {one.attributes.get("dead_letter_projector"): one for one in pubsub.receive(MONITORING, 3)}
    assert "example.com" not in str([(one.data, dict(one.attributes)) for one in found.values()])
    assert found["receipts"].data == b""
    assert (json.loads(found["buyers"].data)["cents"], found["buyers"].attributes["trace"]) == (13, "t1")
    assert json.loads(found[None].data)["cents"] == 6
    assert holding(site, email) == ["contacts", "dead_letters", "journal"]
