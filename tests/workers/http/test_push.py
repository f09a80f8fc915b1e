"""POST /pubsub/push, with tokens signed by keys of the test's own."""

import asyncio
import json
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
import trustme
from google.auth import crypt, jwt

from models.events.message import Message, Receipt
from tasks.ingest import intake
from tests.events import event, recalled
from tests.interleaving import WAITING_FOR_A_LOCK, locking
from tests.readings import notes, scrape
from tests.site import ROOT, until
from tests.workers.http.serving import TOKEN, refusal, serving
from tests.workers.http.test_uploads import sending
from workers.http.shared_appends import SharedAppends

AUDIENCE, ACCOUNT = "https://projections.example/pubsub/push", "pusher@example.iam.gserviceaccount.com"
KEYS = {name: trustme.CA(key_type=trustme.KeyType.RSA) for name in ("first", "second")}


@pytest.fixture(scope="module")
def google():
    """Serves the certificates that are named in its `published`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if server.published else 500)
            self.end_headers()
            self.wfile.write(
                json.dumps({name: KEYS[name].cert_pem.bytes().decode() for name in server.published}).encode()
            )

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def api(site, google, request):
    google.published = ["first"]
    settings = {"AUDIENCE": AUDIENCE, "SERVICE_ACCOUNT": ACCOUNT, "CERTS_URL": f"http://127.0.0.1:{google.server_port}"}
    variables = {f"PUBSUB_PUSH_{name}": value for name, value in settings.items()} | getattr(request, "param", {})
    with serving(site, **variables) as api:
        yield api


@cache
def signer_of(key, key_id):
    return crypt.RSASigner.from_string(KEYS[key].private_key_pem.bytes(), key_id)


def token(key="first", key_id=None, **claims):
    now, signer = int(time.time()), signer_of(key, key_id or key)
    usual = {"iss": "https://accounts.google.com", "aud": AUDIENCE, "email": ACCOUNT, "email_verified": True}
    return jwt.encode(signer, usual | {"iat": now, "exp": now + 3600} | claims).decode()


def post(api, sent, bearer=None):
    message = {"data": b64encode(json.dumps(sent).encode()).decode(), "publishTime": "2024-03-01T09:00:01.5Z"}
    headers = {"Authorization": f"Bearer {bearer or token()}"}
    return api.post("/pubsub/push", json={"message": message, "subscription": "s"}, headers=headers)


def pushed(api, data, attributes, *, wrapped):
    """With the headers that Google and its proxies add."""
    published, bearer = "2024-03-01T09:00:01.5Z", f"Bearer {token()}"
    headers = {"Authorization": bearer, "X-Serverless-Authorization": bearer, "From": "noreply@google.com"}
    headers |= {"Forwarded": "for=10.0.0.1", "Cookie": "a=b", "Cf-Access-Jwt-Assertion": "secret"}
    if wrapped:
        message = {"data": b64encode(data).decode(), "attributes": attributes, "publishTime": published}
        data = json.dumps({"message": message, "subscription": "s"})
    else:
        headers |= {name: value.encode() for name, value in attributes.items()}
        headers |= {"X-Goog-Pubsub-Publish-Time": published, "X-Goog-Pubsub-Message-Id": "7"}
    return api.post("/pubsub/push", content=data, headers=headers)


def stored(site, sent):
    return site.rows("projection_engine.journal", event_id=sent["event_id"])


def test_an_event_a_duplicate_and_an_invalid_message_are_all_acked(site, api):
    sent = recalled(note="x" * 900_000)
    assert [post(api, one).status_code for one in (sent, sent, recalled("bad", quality=9))] == [204] * 3
    assert [row["received_at"].year for row in stored(site, sent)] == [2024]
    assert [one["user_ids"] for one in site.json("rejected", "list")] == [["bad"]]


def test_an_unwrapped_payload_keeps_its_envelope_s_headers_and_never_the_token(site, api):
    sent = recalled()
    headers = {"Authorization": f"Bearer {token()}", "event_type": sent.pop("event_type")}
    assert api.post("/pubsub/push", json=sent, headers=headers).status_code == 204
    assert json.loads(stored(site, sent)[0]["attributes"]) == {
        "event_type": "ItemRecalled",
        "content-type": "application/json",
    }


def test_a_push_is_stored_as_the_bridge_stores_it_whether_wrapped_or_not(site, api):
    attributes = {"type": '"LoggedOut"', "id": "zoë %41", "time": "2024-03-01T09:00:00Z", "author": "猫"}
    attributes |= {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "projections_history": "true"}
    data, rows = b'{"user_id": "ann"}', []
    for send in (
        lambda: intake.append(site.service, [Message(data, attributes, datetime(2024, 3, 1, 9, 0, 1, 500_000, UTC))]),
        lambda: pushed(api, data, attributes, wrapped=True),
        lambda: pushed(api, data, attributes, wrapped=False),
    ):
        send()
        rows += site.sql("""
            DELETE FROM projection_engine.journal WHERE event_id LIKE 'zo%'
            RETURNING event_id, event_type, received_at, attributes, history, original::text, data::text
        """)
    assert rows == rows[:1] * 3 and rows[0][:2] == ("zoë %41", "LoggedOut")


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_cloudevent_with_no_data_is_pushed(site, api, wrapped):
    context = {"ce-specversion": "1.0", "ce-type": "LoggedOut", "ce-id": "e", "ce-time": "2024-03-01T09:00:00Z"}
    assert pushed(api, b"", context, wrapped=wrapped).status_code == 204
    assert len(stored(site, {"event_id": "e"})) == 1


@pytest.mark.slow
@pytest.mark.parametrize("wrapped", [True, False])
def test_the_largest_message_is_acked_and_kept_as_rejected(site, api, wrapped):
    data, attributes = b"x" * 10 * 2**20, {f"{number:a>256}": "é" * 512 for number in range(100)}
    assert pushed(api, data, attributes, wrapped=wrapped).status_code == 204
    [(kept, as_sent, reason)] = site.sql(
        "DELETE FROM projection_engine.rejected WHERE length(data) > 9e6 RETURNING data, attributes, reason"
    )
    assert bytes(kept) == data and json.loads(as_sent) == attributes and "too large" in reason


def test_oversized_messages_are_stored_one_at_a_time_and_hold_up_no_other():
    sizes, running, large, oversized = [], [], 2**20, 2**20 + 1

    async def append(messages):
        running.append(size := len(messages[0].data))
        sizes.append(list(running))
        await asyncio.sleep(0)
        running.remove(size)
        return Receipt()

    async def push_all():
        appends = SharedAppends(append)
        await asyncio.gather(*(appends.append(Message(bytes(size))) for size in (oversized, oversized, large)))

    asyncio.run(push_all())
    assert [oversized, large] in sizes and max(one.count(oversized) for one in sizes) == 1


def request_head(length, bearer, more=""):
    headers = f"Host: localhost\r\nAuthorization: Bearer {bearer}\r\nContent-Length: {length}\r\n{more}"
    return f"POST /pubsub/push HTTP/1.1\r\n{headers}\r\n".encode()


def test_the_most_attributes_fit_in_headers_that_arrive_in_parts(site, api):
    head = request_head(0, token(), "".join(f"{number:a>256}: {'v' * 1024}\r\n" for number in range(100)))
    with sending(api, head[:-2]) as client:
        for _ in range(3):  # Each takes the server's loop round, so it has read the part by then.
            api.get("/docs")
        client.sendall(head[-2:])
        assert client.recv(12) == b"HTTP/1.1 204"


@pytest.mark.parametrize("api", [{"TIMING__UPLOAD_SILENCE": 0.1}], indirect=True, ids=["impatient"])
def test_no_body_is_asked_for_before_the_token_is_checked_and_a_refused_body_shows_in_health(site, api):
    def status(length, bearer, more="Expect: 100-continue\r\n"):
        with sending(api, request_head(length, bearer, more)) as client:
            return int(client.recv(12)[9:])

    assert [status(length, "wrong") for length in (14_000_000, 2**30)] == [401, 401]
    assert not notes(site.service, "too large")
    assert (status(2**30, token()), status(9, token(), "")) == (413, 408)
    assert all(notes(site.service, words) for words in ("malformed", "too large", "too slowly"))
    assert status(14_000_000, token()) == 100


def test_a_push_without_authentication_shows_but_only_one_that_cannot_be_stored_raises_the_alert(site, api):
    site.service.broker.delete("projections:troubles")
    assert api.post("/pubsub/push", json={}, headers={"Authorization": ""}).status_code == 401
    assert scrape(site.service)["failing_tasks",] == 0 and "turn on authentication" in site.cli("status").output
    site.sql("ALTER TABLE projection_engine.rejected RENAME digest TO other")
    refused = post(api, {})
    site.sql("ALTER TABLE projection_engine.rejected RENAME other TO digest")
    assert refused.is_error and scrape(site.service)["failing_tasks",] == 1
    assert notes(site.service, "turn on authentication") and notes(site.service, "digest")


def test_any_other_token_stores_nothing(site, api):
    """Each refusal replaces the last note of its status, so neighbours must expect different words."""
    for bearer, status, words in [
        (TOKEN, 401, "malformed"),
        (token(exp=1), 401, "has expired"),
        (token("second", key_id="first"), 401, "not signed by Google"),
        (token("second"), 401, "one of Google's keys"),
        (token(iss="someone"), 401, "not issued by Google"),
        (token(email="other@example.com"), 403, "PUBSUB_PUSH_SERVICE_ACCOUNT"),
        (token(aud="other"), 403, "PUBSUB_PUSH_AUDIENCE"),
        (token(email_verified=False), 403, "PUBSUB_PUSH_SERVICE_ACCOUNT"),
    ]:
        assert words in refusal(post(api, sent := recalled(), bearer), status)
        assert stored(site, sent) == [], words
        assert notes(site.service, words), words


@pytest.mark.parametrize("api", [{"TIMING__PUSH_KEYS_RETRY": 0}], indirect=True, ids=["no pause"])
def test_a_new_key_is_fetched_and_known_ones_serve_while_fetching_fails(api, google):
    assert post(api, recalled()).status_code == 204
    google.published = []
    assert "signing keys cannot be fetched" in refusal(post(api, recalled(), token("second")), 503)
    assert post(api, recalled()).status_code == 204
    google.published = ["second"]
    assert post(api, recalled(), token("second")).status_code == 204


def test_concurrent_pushes_share_an_append_and_none_is_acked_before_its_commit(site, api, monkeypatch):
    sizes, arrived, parse, join = [], [], intake.parse, SharedAppends.append
    monkeypatch.setattr(intake, "parse", lambda service, batch: sizes.append(len(batch)) or parse(service, batch))
    monkeypatch.setattr(SharedAppends, "append", lambda self, message: arrived.append(1) or join(self, message))
    with ThreadPoolExecutor(9) as pool:
        with locking(site, "SELECT FROM projection_engine.head FOR UPDATE"):
            answers = [pool.submit(post, api, recalled())]
            until(lambda: site.value(WAITING_FOR_A_LOCK))
            answers += [pool.submit(post, api, recalled()) for _ in range(8)]
            until(lambda: len(arrived) == 9)
            assert not any(one.done() for one in answers)
        assert [one.result().status_code for one in answers] == [204] * 9
    assert sizes == [1, 8]


@pytest.fixture
def paused_rule(site):
    site.load(ROOT / "examples/handles.py")
    site.cli("pause", "handles")


@pytest.mark.parametrize("api", [{"TIMING__PUSH_HOLD": 0}], indirect=True, ids=["no hold"])
def test_of_a_shared_append_only_the_push_that_must_wait_is_refused(site, paused_rule, api, monkeypatch):
    arrived, join = [], SharedAppends.append
    monkeypatch.setattr(SharedAppends, "append", lambda self, message: arrived.append(1) or join(self, message))
    with ThreadPoolExecutor(3) as pool, locking(site, "SELECT FROM projection_engine.head FOR UPDATE"):
        pool.submit(post, api, recalled())
        until(lambda: site.value(WAITING_FOR_A_LOCK))
        answers = pool.map(lambda one: post(api, one), [event("HandleClaimed", user_id="bo", handle="x"), recalled()])
        until(lambda: len(arrived) == 3)
    assert "handles must check it" in refusal(next(answers), 503)
    assert next(answers).status_code == 204


@pytest.mark.parametrize("api", [{"TIMING__PUSH_HOLD": 60}], indirect=True, ids=["long hold"])
def test_a_push_waits_out_a_brief_pause_of_a_strict_rule(site, paused_rule, api, monkeypatch):
    tries, join = [], SharedAppends.append
    monkeypatch.setattr(SharedAppends, "append", lambda self, message: tries.append(1) or join(self, message))
    with ThreadPoolExecutor(1) as pool:
        pushed = pool.submit(post, api, event("HandleClaimed", user_id="bo", handle="x"))
        until(lambda: len(tries) > 1)
        site.cli("resume", "handles")
    assert (pushed.result().status_code, site.value("SELECT handle FROM user_handles")) == (204, "x")


def test_push_is_off_until_it_is_configured(site):
    site.service.broker.delete("projections:troubles")
    with serving(site) as api:
        assert "set PUBSUB_PUSH_AUDIENCE" in refusal(post(api, recalled()), 404)
    assert notes(site.service, "push is off") and scrape(site.service)["failing_tasks",] == 0
