"""The built-in senders, against real receivers, and the examples on real workers."""

import base64
import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from threading import Event

import pytest

from models import CeleryTask, Delivery, Notify, Refused, RetryAfter, Setting, Topic, UserStreak, Webhook
from tasks.db.errors import Problem
from tasks.pubsub.admin import set_up
from tasks.reactions.senders import Senders
from tests.doubles.receiver import SECRET
from tests.events import created, studied
from tests.site import ROOT, until
from workers import senders
from workers.settings import Settings

DELIVERY = Delivery("msg_1", "user:ann", "hello", {"text": "猫\r\n"})
EXAMPLES = ROOT / "examples"


def send(sender, settings=None, delivery=DELIVERY):
    Senders(senders.factories(settings or Settings())).send(
        Notify("told", UserStreak, lambda row: (), sender), delivery
    )


def streak(user, days):
    return [studied(user, at=(datetime.now(UTC) - timedelta(days=3 + day)).isoformat()) for day in range(days)]


def test_a_webhook_is_signed_and_carries_the_id(receiver):
    send(Webhook(receiver.url, SECRET))
    assert receiver.taken == [("msg_1", DELIVERY.body)]


@pytest.mark.parametrize(
    ("status", "error"),
    [(400, Refused), (410, Refused), (401, Problem), (429, Problem), (500, Problem), (307, Problem)],
)
def test_only_an_answer_about_the_message_is_a_refusal_and_no_redirect_is_followed(receiver, status, error):
    receiver.answer = lambda _: (status, {"location": receiver.url, "retry-after": "soon"})
    with pytest.raises(error, match=f"^the receiver answered {status}"):
        send(Webhook(receiver.url, SECRET))
    assert len(receiver.attempts) == 1


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(receiver, as_date):
    header = format_datetime(datetime.now(UTC) + timedelta(seconds=600), usegmt=True) if as_date else "600"
    receiver.answer = lambda _: (503, {"retry-after": header})
    with pytest.raises(RetryAfter) as raised:
        send(Webhook(receiver.url, SECRET))
    assert 500 < raised.value.seconds <= 600


@pytest.mark.parametrize(
    ("url", "secret", "cause"),
    [
        ("http://me:hidden@{}/hidden", SECRET, "cannot be reached: Connection refused"),
        ("hidden", SECRET, "address cannot be read"),
        ("http://{}", "hidden secret!!", "must be base64"),
        ("http://{}", Setting("NO_SUCH_SETTING"), "NO_SUCH_SETTING is not set"),
    ],
)
def test_a_webhook_that_cannot_be_sent_names_the_cause_and_no_secret(nobody, url, secret, cause):
    with pytest.raises(Problem, match=cause) as raised:
        send(Webhook(url.format(nobody), secret))
    assert "hidden" not in str(raised.value)


def test_a_topic_gets_the_body_with_the_id_and_the_ordering_key(pubsub):
    set_up(pubsub)
    send(Topic("progress-events"), pubsub.settings)
    [message] = pubsub.receive("progress-projection", 1)
    assert (json.loads(message.data), message.ordering_key) == (DELIVERY.body, "user:ann")
    assert message.attributes == {"message_id": "msg_1", "reaction": "told", "name": "hello"}


def test_a_celery_task_gets_the_body_as_its_arguments_and_text_stays_text(site):
    send(CeleryTask("app.greet", "mail"), site.service.settings)
    task = json.loads(site.service.heartbeats.broker.rpop("mail"))
    assert (task["headers"]["task"], task["headers"]["id"]) == ("app.greet", "msg_1")
    assert json.loads(base64.b64decode(task["body"]))[1] == DELIVERY.body
    for body in ([1], {"note": {"__type__": "bytes", "__value__": "x"}}):
        with pytest.raises(Refused):
            send(CeleryTask("app.greet"), site.service.settings, Delivery("msg_2", "user:ann", "odd", body))


@pytest.mark.slow
def test_the_examples_on_a_worker_with_one_process_while_a_receiver_hangs(site, receiver):
    site.append([*streak("old", 8), created(title="black cat")])
    site.project()
    modules = [EXAMPLES / f"{name}.py" for name in ("milestones", "reminders", "search", "difficulty")]
    site.load(*modules, SEARCH_DB=site.folder / "search.db")
    released = Event()
    receiver.answer = lambda _: 204 if released.is_set() else released.wait() and 500
    site.worker(concurrency=1)
    site.beat()
    site.append(streak("ann", 7))
    until(lambda: receiver.attempts)
    site.append([created("dog", "black dog"), studied("bo", at=datetime.now(UTC).isoformat())])
    until(lambda: [one["state"] for one in site.json("reactions", "show", "bo")] == ["planned"])
    until(lambda: site.json("reactions")[2]["totals"]["sent"] >= 2)
    released.set()
    site.sql("UPDATE projection_engine.planned SET at = now(), due_at = now() WHERE ordering_key = 'user:bo'")
    until(lambda: len(receiver.taken) == 3)
    assert [body["milestone"] for body in receiver.bodies if body["user_id"] == "ann"] == ["streak_3", "streak_7"]
    assert {"user_id": "bo", "text": "Your streak ends tonight", "streak": 1} in receiver.bodies
    assert len({message_id for message_id, _ in receiver.attempts}) == 3 < len(receiver.attempts)
    with closing(sqlite3.connect(site.folder / "search.db")) as db:
        assert db.execute("SELECT item_id FROM items('black') ORDER BY 1").fetchall() == [("cat",), ("dog",)]
    site.cli("verify")


@pytest.mark.slow
def test_a_sender_that_ends_its_process_holds_up_only_its_own_key(site):
    (module := site.folder / "fatal.py").write_text(
        "import os\nfrom models import *\n"
        "def send(one):\n    one.ordering_key == 'user:u3' and os._exit(1)\n"
        "fatal = Notify('fatal', UserStreak, lambda row: [Message('hi')], send, first_delay=0.2)\n"
    )
    site.load(module, HISTORY_AFTER_DAYS=36_500)
    site.append([studied(f"u{number}") for number in range(6)])
    site.project()
    site.worker()
    site.beat()
    until(lambda: site.json("reactions")[0]["totals"]["sent"] == 5)
    assert site.json("reactions", "show", "u3")[0]["error"] == "the process ended while it was sending"
