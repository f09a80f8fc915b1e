"""POST /pubsub/push, with tokens signed by keys of the test's own."""

import json
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
import trustme
from google.auth import crypt, jwt

from tasks.ingest import intake
from tests.events import event, recalled
from tests.interleaving import WAITING_FOR_A_LOCK, locking
from tests.readings import notes
from tests.site import ROOT, until
from tests.workers.http.serving import TOKEN, refusal, serving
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


def test_any_other_token_stores_nothing(site, api):
    """Each 403 replaces the note of the one before, so neighbours must expect different words."""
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
        assert status == 401 or notes(site.service, words), words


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
def test_a_push_waits_out_a_brief_trouble_of_a_strict_rule(site, paused_rule, api, monkeypatch):
    tries, join = [], SharedAppends.append
    monkeypatch.setattr(SharedAppends, "append", lambda self, message: tries.append(1) or join(self, message))
    with ThreadPoolExecutor(1) as pool:
        pushed = pool.submit(post, api, event("HandleClaimed", user_id="bo", handle="x"))
        until(lambda: len(tries) > 1)
        site.cli("resume", "handles")
    assert (pushed.result().status_code, site.value("SELECT handle FROM user_handles")) == (204, "x")


def test_push_is_off_until_it_is_configured(site):
    with serving(site) as api:
        assert "set PUBSUB_PUSH_AUDIENCE" in refusal(post(api, recalled()), 404)
