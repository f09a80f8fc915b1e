"""The built-in senders, against real receivers, and the examples on real workers."""

import json
import logging
import socket
import sqlite3
import ssl
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from functools import partial
from threading import Event

import pytest
import trustme

from models import Delivery, Notify, Refused, RetryAfter, Setting, Topic, UserStreak, Webhook
from tasks.db.errors import Problem
from tasks.pubsub.admin import set_up
from tasks.reactions.senders import Senders
from tests.doubles.receiver import SECRET, Receiver
from tests.events import created, studied
from tests.site import ROOT, until
from workers import senders
from workers.settings import Settings

DELIVERY = Delivery("msg_1", "user:ann", "hello", {"text": "猫\r\n"})
EXAMPLES = ROOT / "examples"


def sending_by(sender, settings=None, **options):
    notify = Notify("told", UserStreak, lambda row: (), sender, **options)
    return partial(Senders(partial(senders.sender, settings or Settings())).send, notify)


def send(sender, settings=None, delivery=DELIVERY):
    sending_by(sender, settings)(delivery)


def streak(user, days):
    return [studied(user, at=(datetime.now(UTC) - timedelta(days=3 + day)).isoformat()) for day in range(days)]


def test_a_webhook_is_signed_and_carries_the_id(receiver):
    send(Webhook(receiver.url, SECRET))
    assert receiver.taken == [("msg_1", DELIVERY.body)]


@pytest.mark.parametrize(
    ("status", "error"),
    [(400, Refused), (410, RetryAfter), (401, Problem), (429, Problem), (500, Problem), (307, Problem)],
)
def test_only_an_answer_about_the_message_is_a_refusal_and_no_redirect_is_followed(receiver, status, error):
    receiver.answer = lambda _: (status, {"location": receiver.url, "retry-after": "soon"})
    with pytest.raises(error, match=f"^the receiver answered {status}"):
        send(Webhook(receiver.url, SECRET))
    assert len(receiver.attempts) == 1


def test_after_a_refusal_the_connection_is_new_so_that_it_may_reach_another_server(receiver):
    post, connections = sending_by(Webhook(receiver.url, SECRET)), []
    receiver.answer = lambda _: connections.append(receiver.last_request) or (400 if len(connections) == 2 else 204)
    for _ in range(3):
        with suppress(Refused):
            post(DELIVERY)
    assert connections[0] is connections[1] is not connections[2]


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


@pytest.mark.parametrize(
    "rest",
    [
        b"content-length: 100\r\n\r\nthe start",
        b"content-length: 100\r\n\r\n",
        b"content-length: 9000000000\r\n\r\n" + b"x" * 10_000,
        b"transfer-encoding: chunked\r\n\r\n5\r\nhello\r\n",
        b"transfer-encoding: chunked\r\n\r\nno chunk\r\n",
        b"content-encoding: gzip\r\ncontent-length: 7\r\n\r\nno gzip",
        b"connection: close\r\ncontent-length: 100\r\n\r\n",
        b"\r\nuntil the connection ends",
    ],
    ids=range(8),
)
def test_the_status_decides_whatever_follows_it(receiver, rest):
    """With this time limit, waiting for the body would outlast the test's own."""
    post = sending_by(Webhook(receiver.url, SECRET), time_limit=3600)
    receiver.answer = lambda _: b"HTTP/1.1 200 OK\r\n" + rest
    post(DELIVERY)
    receiver.answer = lambda _: b"HTTP/1.1 422 No\r\n" + rest
    with pytest.raises(Refused, match="422"):
        post(DELIVERY)


@pytest.mark.parametrize("answer", [204, b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"])
def test_a_connection_is_used_again_after_a_short_answer(receiver, answer):
    post = sending_by(Webhook(receiver.url, SECRET))
    receiver.answer = lambda _: answer
    assert len({post(DELIVERY) or receiver.last_request for _ in range(3)}) == 1


def test_a_receiver_may_know_any_of_several_secrets(receiver):
    for receiver.secret in (SECRET, "whsec_bmV3"):
        send(Webhook(receiver.url, f"whsec_bmV3  {SECRET}"))
    assert len(receiver.taken) == 2


@pytest.fixture
def proxy(monkeypatch, tmp_path):
    """It answers in the receiver's place. Every host name stands for loopback."""
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: resolve("127.0.0.1", *rest))
    (tmp_path / "netrc").write_text("default login someone password else\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with Receiver() as server:
        monkeypatch.setenv("http_proxy", f"me:p%40ss@127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", ".inside.test")
        yield server


def test_a_webhook_goes_through_the_proxy_and_each_gets_its_own_login(proxy):
    send(Webhook("http://ann:pw@hooks.test/hook?key=1", SECRET))
    headers = proxy.last_request.headers
    assert proxy.last_request.path == "http://hooks.test/hook?key=1"
    assert (headers["authorization"], headers["proxy-authorization"]) == ("Basic YW5uOnB3", "Basic bWU6cEBzcw==")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "app.inside.test"])
def test_loopback_and_no_proxy_are_reached_directly_and_netrc_is_not_read(proxy, receiver, host):
    send(Webhook(receiver.url.replace("127.0.0.1", host), SECRET))
    assert (len(receiver.taken), proxy.attempts, receiver.last_request.path) == (1, [], "/hook?key=hidden")
    assert not [name for name in receiver.last_request.headers if "authorization" in name.lower()]


@pytest.mark.parametrize(
    ("address", "cause"),
    [("http://me:hidden@{}", "proxy cannot be reached: Connection refused"), ("socks5://me:hidden@{}", "HTTPS_PROXY")],
)
def test_a_proxy_that_fails_is_named_as_the_cause(proxy, monkeypatch, nobody, address, cause):
    monkeypatch.setenv("https_proxy", address.format(nobody))
    with pytest.raises(Problem, match=cause) as raised:
        send(Webhook("https://hooks.test/hidden", SECRET))
    assert "hidden" not in str(raised.value)


def test_a_receivers_certificate_is_checked_against_the_systems_authorities(receiver, monkeypatch, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    accept = receiver.get_request
    receiver.get_request = lambda: (context.wrap_socket((pair := accept())[0], server_side=True), pair[1])
    webhook = Webhook(receiver.url.replace("http:", "https:"), SECRET)
    with pytest.raises(Problem, match="certificate is not accepted: unable to get local issuer"):
        send(webhook)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    send(webhook)
    assert len(receiver.taken) == 1


def test_no_log_has_the_address(receiver, caplog):
    caplog.set_level(logging.DEBUG)
    receiver.answer = lambda _: b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nnot a header\r\n\r\n"
    send(Webhook(receiver.url, SECRET))
    logging.getLogger("urllib3.connectionpool").debug("another client's line")
    assert "hidden" not in caplog.text and "another client's line" in caplog.text


def test_a_topic_gets_the_body_with_the_id_and_the_ordering_key(pubsub):
    set_up(pubsub)
    send(Topic("progress-events"), pubsub.settings)
    [message] = pubsub.receive("progress-projection", 1)
    assert (json.loads(message.data), message.ordering_key) == (DELIVERY.body, "user:ann")
    assert message.attributes == {"message_id": "msg_1", "reaction": "told", "name": "hello"}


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
