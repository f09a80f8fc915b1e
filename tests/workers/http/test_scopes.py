"""What each kind of token may do."""

import json
import re
import time

import jwt
import pytest

from tasks.celery_tasks import commands
from tests.events import amended, created, merged, recalled, voided
from tests.readings import run_task
from tests.workers.http.serving import SECRETS, answer, bearing, client, listening, refusal, serving
from workers.tokens import SCOPES

ANN = bearing("read write erase", sub="ann")
ORIGIN = "https://app.test"
OPEN_TO = {
    "write": {"append_events"},
    "erase": {"erase_user", "erasure_forecast"},
    "read": {"list_events", "show_event", "event_changes", "wait", "progress", "due", "stats", "freshness", "live"}
    | {"user_history", "past_state", "export_user", "list_tables", "read_table"},
}


@pytest.fixture(scope="module")
def api(site):
    site.append([recalled("ann"), recalled("bo", event_id="of-bo"), created()])
    site.project()
    with serving(site, CORS_ORIGINS=f"{ORIGIN}/") as api:
        yield api


def operations(api):
    paths = answer(api.get("/openapi.json"))["paths"]
    return [(method, path, one) for path in paths if "/api/" in path for method, one in paths[path].items()]


def scopes_of(operation):
    return [scope for scheme in operation.get("security", ()) for scope in scheme["HTTPBearer"]]


def test_every_route_declares_one_scope(api):
    assert [path for _, path, one in operations(api) if len(scopes_of(one)) != 1] == ["/api/token"]


@pytest.mark.parametrize("user", [{}, {"sub": "nobody"}])
@pytest.mark.parametrize("scope", [*SCOPES, "", "admin"])
def test_every_route_with_every_kind_of_token(api, scope, user):
    """The parameter is unknown, so a request that is let through is refused before it does anything."""
    for method, path, one in operations(api):
        needed = next((name for name, ids in OPEN_TO.items() if one["operationId"] in ids), "operate")
        response = api.request(method, re.sub(r"\{\w+\}", "1", path) + "?unknown=1", headers=bearing(scope, **user))
        assert response.status_code in ((404, 422) if scope == needed or path == "/api/token" else (403,)), path


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        (bearing("read", exp=time.time() - 1), "has expired"),
        (bearing("read", secret="x" * 40), "signed with its TOKEN_SECRETS"),
        (bearing("read", exp=None), "not valid"),
        (bearing("read", sub=""), "sub is empty"),
        (bearing("read", sub=None), "sub "),
        (bearing(["read"]), "scope must be text"),
        ({"Authorization": f"Bearer {jwt.encode({'scope': 'read'}, SECRETS[0])}"}, '"exp"'),
        ({"Authorization": f"Bearer {jwt.encode({'scope': 'read', 'exp': 2**32}, None, 'none')}"}, "not valid"),
    ],
    ids=range(8),
)
def test_a_bad_token_gets_401_and_its_cause(api, headers, cause):
    assert cause in refusal(api.get("/api/tables", headers=headers), 401)


def test_the_command_mints_with_the_first_secret_and_an_older_one_is_still_valid(site, api):
    minted = site.run(
        "token", "--scope", "read write", "--user", "ann", "--expires", "2h", TOKEN_SECRETS=",".join(SECRETS)
    )
    claims = jwt.decode(minted.stdout.strip(), SECRETS[0], ["HS256"])
    assert claims == {"scope": "read write", "sub": "ann", "exp": pytest.approx(time.time() + 7200, abs=100)}
    assert answer(api.get("/api/token", headers=bearing("read", SECRETS[1], sub=7, name="\ud800")))["user_id"] == "7"
    short = site.run("token", "--scope", "read", TOKEN_SECRETS="hunter2", status=1).stderr
    assert "at least 32 bytes" in short and "hunter2" not in short


@pytest.mark.parametrize(
    "path",
    [
        *(f"users/bo/{what}" for what in ("progress", "due", "stats", "history", "state?at=1", "export", "freshness")),
        *("users/-/progress?user_id=bo", "events?user_id=bo", "events?ordering_key=item:cat", "events/of-bo"),
        *("changes/2", "wait?position=1&user_id=bo", "live?user_id=bo", "live?source=activity", "tables/item_mapping"),
        *(
            "tables/user_progress_view?user_id=ann&user_id=bo",
            "tables/user_progress_view?user_id.eq=bo",
            "live?table=user_item_totals&user_id=bo",
        ),
        "live?table=item_mapping&ordering_key=item:cat",
    ],
)
def test_a_users_token_reads_nothing_of_another(api, path):
    assert "token is for" in refusal(api.get(f"/api/{path}", headers=ANN), 403)


def test_a_users_token_is_limited_to_that_user_where_it_names_nobody(site, api):
    def read(path):
        return answer(api.get(f"/api/{path}", headers=ANN))["items"]

    assert {one["ordering_key"] for one in read("events")} == {"user:ann"}
    assert [one["user_id"] for one in read("tables/user_progress_view")] == ["ann"]
    assert read("tables/user_item_totals?user_id.gt=ann") == []
    assert "item_mapping" not in [one["name"] for one in read("tables")]
    assert "has not arrived" in refusal(api.get("/api/wait?event_id=of-bo&timeout=0", headers=ANN), 409)
    assert answer(api.get("/api/users/ann/export", headers=ANN))["rejected"] is None
    with listening(api, ANN) as frames:
        site.append([recalled("bo"), recalled("ann")])
        assert next(frames)["data"]["ordering_key"] == "user:ann"


@pytest.mark.parametrize(
    "other",
    [
        recalled("bo"),
        created(),
        merged("ann", "bo"),
        merged("bo", "ann"),
        voided(recalled("bo")),
        amended(recalled("bo")),
    ],
)
def test_a_users_token_writes_nothing_unless_all_is_that_users(site, api, other):
    assert "Nothing was stored" in refusal(api.post("/api/events", json=[own := recalled(), other], headers=ANN), 403)
    assert site.rows("projection_engine.journal", event_id=own["event_id"]) == []


def test_a_users_token_cannot_reach_another_by_a_void_a_kept_rejection_or_an_erasure(site, api):
    sent = [voided(recalled("ann", event_id="of-bo")), recalled("bo", at="2999-01-01T00:00:00Z")]
    assert "future" in answer(api.post("/api/events", json=sent, headers=ANN))["rejections"][-1]["reason"]
    site.project()
    assert answer(api.get("/api/events/of-bo"))["corrected"] is None
    assert answer(api.get("/api/rejected?user_id=bo"))["total"] == 0
    assert refusal(api.post("/api/users/bo/erase", headers=ANN), 403)


def test_a_stream_ends_when_its_token_does(api):
    with listening(api, bearing("read", exp=int(time.time()) + 2), source="journal") as frames:
        assert [one["data"] for one in frames] == [{"reason": "the token has expired"}]


def test_only_the_named_origins_may_call_and_they_can_read_a_refusal(api):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    with client(api.base_url, token=None) as browser:
        for origin, allowed in ((ORIGIN, ORIGIN), ("https://other.test", None)):
            for response in (
                browser.options("/api/events", headers=asked | {"Origin": origin}),
                browser.get("/api/tables", headers={"Origin": origin}),
            ):
                assert response.headers.get("access-control-allow-origin") == allowed


def test_changes_by_route_command_and_task_are_recorded_and_an_erased_id_leaves_the_record(site, api):
    site.append([recalled("cy-9"), recalled("guest-9")])
    kim = bearing("operate erase", name="kim")
    answer(api.post("/api/events/void", json={"user_id": "cy-9", "reason": "cy-9 asked"}, headers=kim))
    answer(api.post("/api/users/guest-9/merge", json={"into_user_id": "cy-9"}, headers=bearing("operate", sub="cy-9")))
    site.cli("pause", "stats")
    run_task(site.service, commands.resume, projector="stats")
    refusal(api.post("/api/projectors/nothing/pause"), 404)
    assert "cy-9 asked" in site.cli("actions").output
    answer(api.post("/api/users/cy-9/erase", headers=kim))
    answer(api.post("/api/rebuilds", json={"user_id": "cy-9"}), 202)
    listed = answer(api.get("/api/actions"))["items"][::-1]
    assert [(one["via"], one["action"], one["outcome"]) for one in listed] == [
        (via, action, "done")
        for via, action in zip(
            ("route", "route", "command", "task", "route", "route"),
            ("void", "merge", "pause", "resume", "erase", "rebuild"),
            strict=True,
        )
    ]
    assert (listed[0]["who"], listed[0]["details"]["reason"]) == ("token kim", "(erased) asked")
    for user in ("kim", "stats", "TOKEN"):
        answer(api.post(f"/api/users/{user}/erase", headers=bearing("erase", sub=user)))
    assert answer(api.get("/api/actions"))["items"][::-1][: len(listed)] == listed
    assert "cy-9" not in json.dumps(listed) and "guest-9" not in json.dumps(listed)
