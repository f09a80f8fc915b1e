"""Who is answered when API_TOKEN and TOKEN_SECRETS are set."""

import time

import jwt
import pytest

from tests.workers.http.serving import SECRETS, TOKEN, answer, bearing, client, listening, refusal
from workers.http import tokens


@pytest.fixture(scope="module")
def stranger(api):
    with client(api.base_url, token=None) as stranger:
        yield stranger


@pytest.mark.parametrize("sent", [None, "Bearer", "Bearer wrong", f"Bearer {TOKEN}x", f"Basic {TOKEN}", b"Bearer \xff"])
def test_the_api_answers_nothing_that_only_resembles_it(stranger, sent):
    response = stranger.get("/api/token", headers={"Authorization": sent} if sent else {})
    assert "API_TOKEN" in refusal(response, 401)
    assert response.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize("path", ["/%61pi/status", "/api%2Fstatus", "/static/%2E%2E/guard.py", "/API/status"])
def test_another_spelling_of_a_path_gets_no_further(stranger, path):
    assert stranger.get(path).status_code in (401, 404)


@pytest.mark.parametrize("path", ["/", "/docs", "/static/main.js", "/health", "/livez", "/metrics"])
def test_probes_and_pages_are_open_and_tell_browsers_to_keep_to_this_origin(stranger, path):
    response = stranger.get(path)
    assert response.status_code == 200
    assert TOKEN not in response.text
    assert {"default-src 'self'", "frame-ancestors 'none'"} < set(
        response.headers["content-security-policy"].split("; ")
    )


@pytest.mark.parametrize("path", ["/health", "/metrics"])
def test_probes_need_it_under_a_name_that_is_not_loopback(stranger, path):
    assert stranger.get(path, headers={"Host": "other.test"}).status_code == 401
    assert stranger.get(path, headers={"Host": "other.test", "Authorization": f"bearer {TOKEN}"}).status_code == 200


def test_no_other_origin_is_given_leave_to_send_it(stranger):
    asked = {"Origin": "http://other.test", "Access-Control-Request-Method": "POST"}
    response = stranger.options("/api/events", headers=asked)
    assert response.status_code == 401
    assert not [name for name in response.headers if name.startswith("access-control")]


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        (bearing("read", exp=time.time() - 1), "has expired"),
        (bearing("read", secret="x" * 40), "signed with its TOKEN_SECRETS"),
        (bearing("read", exp=None), "not valid"),
        (bearing("read", sub=""), "sub is empty"),
        (bearing("read", sub=None), "sub "),
        (bearing("read operate", sub="ann"), "operate acts on everyone"),
        (bearing("read", exp=int(time.time() * 1000)), "not in milliseconds"),
        (bearing("read", nbf=time.time() + 86_000), "not yet valid"),
        (bearing("read", aud="billing"), "needs TOKEN_AUDIENCE"),
        (bearing(["read"]), "scope must be text"),
        ({"Authorization": f"Bearer {jwt.encode({'scope': 'read'}, SECRETS[0])}"}, '"exp"'),
        ({"Authorization": f"Bearer {jwt.encode({'scope': 'read', 'exp': 2**32}, None, 'none')}"}, "not valid"),
    ],
    ids=range(12),
)
def test_a_bad_token_gets_401_and_its_cause(api, headers, cause):
    assert cause in refusal(api.get("/api/tables", headers=headers), 401)


def test_a_signers_clock_may_be_ahead_but_an_expiry_gets_no_leeway(api):
    assert api.get("/api/token", headers=bearing("read", nbf=time.time() + 55)).status_code == 200
    assert "has expired" in refusal(api.get("/api/token", headers=bearing("read", exp=time.time() - 1)), 401)


def test_with_an_audience_only_tokens_for_it_are_valid(site):
    settings = site.connect(TOKEN_SECRETS=SECRETS[0], TOKEN_AUDIENCE="progress", API_TOKEN=TOKEN).settings
    minted = tokens.mint(settings, ["read"], 60, "ann", None)
    others = {str(aud): bearing("read", aud=aud)["Authorization"][7:] for aud in (None, "billing", ["a", "progress"])}
    for valid in (minted, TOKEN, others.pop("['a', 'progress']")):
        assert "read" in tokens.access_of(settings, valid.encode(), {}).scopes
    for token in others.values():
        with pytest.raises(tokens.BadToken, match=r"aud.*TOKEN_AUDIENCE"):
            tokens.access_of(settings, token.encode(), {})


def test_the_command_mints_with_the_first_secret_and_an_older_one_is_still_valid(site, api, monkeypatch):
    monkeypatch.setenv("TOKEN_SECRETS", ",".join(SECRETS))
    minted = site.cli("token", "--scope", "read write", "--user", "ann", "--expires", "2h")
    claims = jwt.decode(minted.stdout.strip(), SECRETS[0], ["HS256"])
    assert claims == {"scope": "read write", "sub": "ann", "exp": pytest.approx(time.time() + 7200, abs=100)}
    assert answer(api.get("/api/token", headers=bearing("read", SECRETS[1], sub=7, name="\ud800")))["user_id"] == "7"
    assert "acts on everyone" in site.cli("token", "--scope", "operate", "--user", "ann", status=1).stderr
    monkeypatch.setenv("TOKEN_SECRETS", "hunter2")
    short = site.cli("token", "--scope", "read", status=1).stderr
    assert "at least 32 bytes" in short and "hunter2" not in short


def test_a_stream_ends_when_its_token_does(api, monkeypatch):
    expires = time.time() + 600
    monkeypatch.setattr("workers.http.subscriptions.time", lambda: expires - 0.05)
    with listening(api, bearing("read", exp=expires), source="journal") as frames:
        assert [one["data"] for one in frames] == [{"reason": "the token has expired"}]
