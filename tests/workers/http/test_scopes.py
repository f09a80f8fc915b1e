"""What each kind of token may do, on one site that has every kind of record of two users.

Each route has a test, `test_route_` and its name, which sends one valid request through `call`.
"""

import json
import re
from datetime import datetime
from functools import partial
from importlib import import_module
from itertools import islice
from pkgutil import iter_modules
from unittest import mock

import pytest
from fastapi import APIRouter
from websockets.exceptions import ConnectionClosed

from models.events.keys import digest_of
from tasks.celery_tasks import commands
from tasks.journal import tombstones
from tasks.refold import rebuild_jobs
from tests.doubles.bigquery_fixtures import queue, switch_on
from tests.events import amended, created, merged, recalled, voided
from tests.workers.http import notes
from tests.workers.http.serving import (
    TOKEN,
    answer,
    bearing,
    client,
    frames_of,
    listening,
    refusal,
    serving,
    socket_to,
)
from tests.workers.http.two_users import (
    ALICE,
    BRUNO,
    events_of,
    failure,
    fold_notes,
    newcomer,
    noted,
    populate,
    position_of,
)
from workers import bootstrap
from workers.http import routes
from workers.http.app import generic_schema
from workers.http.tokens import SCOPES

AS_ALICE = bearing("read write erase", sub=ALICE)
ALICES_EVENTS = [one["event_id"] for one in events_of(ALICE)] + ["alice-failure"]
ORIGIN = "https://app.test"
OPEN_TO = {
    "write": {"append_events"},
    "erase": {"erase_user", "erasure_forecast", "redact_events"},
    "read": {"list_events", "show_event", "event_changes", "wait", "progress", "due", "stats", "freshness", "live"}
    | {"count_events"}
    | {"user_history", "past_state", "export_user", "list_tables", "read_table", "sync_tables", "live_from_cursor"}
    | {"list_group_kinds", "list_groups", "list_members"},
    "": {"show_token", "user_standing"},
}
FOR_EVERYONE_ONLY = {"redact_events"}  # Besides those of `operate`.
OUTSIDE_THE_API = {"show_schema", "health", "liveness", "metrics", "push"}
TABLES = """
    SELECT format('%I.%I', schemaname, tablename) FROM pg_tables WHERE schemaname IN ('public', 'projection_engine')
"""


def run_here(broker, work):
    """In place of a worker, whose own work would hide what a refused request did."""
    done = broker.app.tasks[getattr(commands, work.task.removeprefix("projections.")).name].apply(kwargs=work.arguments)
    broker.app.backend.store_result(done.id, done.result, done.state)
    return done.id


@pytest.fixture(scope="module")
def api(site, bigquery):
    switch_on(site, bigquery, PROJECTOR_MODULES=notes.__name__, HISTORY_AFTER_DAYS=36_500)
    site.react()
    with serving(site, CORS_ORIGINS=f"{ORIGIN}/") as api:
        populate(site)
        broker = bootstrap.broker()
        broker.app.service = bootstrap.service
        with mock.patch.object(broker, "submit", side_effect=partial(run_here, broker)):
            yield api


@pytest.fixture(scope="module")
def stranger(api):
    with client(api.base_url, token=None) as stranger:
        yield stranger


@pytest.fixture(scope="module")
def operations(api):
    paths = generic_schema()["paths"]
    return {one["operationId"]: (method, path, one) for path in paths for method, one in paths[path].items()}


@pytest.fixture(scope="module")
def state(site, api, bigquery):
    """A function whose value changes with any row of any table, any command for a worker and any send to BigQuery."""
    digest = "SELECT '{0}', sum(hashtext(one::text)) FROM {0} one"
    digests = " UNION ALL ".join(digest.format(name) for (name,) in site.sql(TABLES))
    return lambda: dict(site.sql(digests), commands=bootstrap.broker().submit.call_count, sends=len(bigquery.requests))


def scope_for(route):
    return next((scope for scope, names in OPEN_TO.items() if route in names), "operate")


def refused_tokens(scope, user, *, limited):
    """Each as its headers, the status and the cause."""
    yield {}, 401, "send `Authorization: Bearer`"
    yield bearing(scope, secret="x" * 40), 401, "send `Authorization: Bearer`"
    if scope:
        others = " ".join(["admin", *(one for one in SCOPES if one != scope)])
        yield bearing(f"{scope} operate", sub=user), 401, "the token is not valid: operate acts on everyone"
        for headers in (bearing(""), bearing(others), bearing(others.replace("operate", ""), sub=user)):
            yield headers, 403, f"this needs the scope {scope},"
    if scope == "operate":
        yield bearing(scope, groups=[]), 401, "the token is not valid: operate acts on everyone"
    elif limited:
        yield bearing(scope, groups=[]), 403, ""
    if limited:
        yield bearing(scope, sub=BRUNO), 403, "the token is for"


def pytest_generate_tests(metafunc):
    """The tokens that are allowed. `operate` is not for one user."""
    if "call" in metafunc.fixturenames:
        route = metafunc.function.__name__.removeprefix("test_route_")
        for_users = scope_for(route) != "operate" and route not in FOR_EVERYONE_ONLY
        metafunc.parametrize("call", ["API_TOKEN", "scope", *(["user"] if for_users else [])], indirect=True)


@pytest.fixture
def call(request, api, stranger, operations, state):
    """Sends the request with a token that is allowed, and gives the body. Once, it first tries all that are refused.

    `user` is whom the request is about, or with `named=False` only whom a user's token is for.
    """
    route = request.function.__name__.removeprefix("test_route_")
    scope, (method, template, _) = scope_for(route), operations[route]

    def call(path, body=None, *, status=200, user=ALICE, named=True, read=lambda response: json.loads(response.read())):
        path = f"/api/{path}"
        assert re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", template), path.partition("?")[0])
        call.count += 1
        if request.param == "scope":
            before = state()
            for headers, refused, cause in refused_tokens(scope, user, limited=named and scope not in ("", "operate")):
                with stranger.stream(method, path, json=body, headers=headers) as response:
                    assert response.status_code == refused, cause
                    [(field, text)] = json.loads(response.read()).items()
                assert field == "detail" and text.startswith(cause) and user not in text
            assert state() == before
        tokens = {"API_TOKEN": {}, "scope": bearing(scope), "user": bearing(scope, sub=user)}
        with api.stream(method, path, json=body, headers=tokens[request.param]) as response:
            assert response.status_code == status, response.read()
            found = read(response)
        if request.param == "user":
            assert BRUNO not in str(found)
        if isinstance(found, dict) and "outcome" in found:
            assert found.pop("outcome")["parts"]
        return found

    call.token, call.count = request.param, 0
    yield call
    assert call.count == 1, "the test must send its request once"


def column(listing, name):
    return [one[name] for one in listing["items"]]


def has(found, **expected):
    assert {name: found[name] for name in expected} == expected


def test_every_route_has_a_test_and_declares_its_scope(operations):
    """The routers also have those that the schema leaves out."""
    modules = [import_module(f"{routes.__name__}.{one.name}") for one in iter_modules(routes.__path__)]
    routers = [one for module in modules for one in vars(module).values() if isinstance(one, APIRouter)]
    tested = {name.removeprefix("test_route_") for name in globals() if name.startswith("test_route_")}
    assert {*operations, *(one.name for router in routers for one in router.routes)} == tested | OUTSIDE_THE_API
    assert {path for _, path, _ in operations.values() if not path.startswith("/api/")} == {
        "/health",
        "/livez",
        "/metrics",
    }
    for name in tested - {"live_socket"}:
        assert operations[name][2]["security"] == [{"HTTPBearer": scope_for(name).split()}], name


# Any token


def test_route_show_token(call):
    granted = {"API_TOKEN": (sorted(SCOPES), None), "scope": ([], None), "user": ([], ALICE)}[call.token]
    has(call("token"), scopes=granted[0], user_id=granted[1])


def test_route_user_standing(stranger):
    """Any scope but `write` will do."""
    ask = partial(stranger.get, "/api/users/alice/standing")
    for headers in (bearing("read"), bearing("operate"), bearing("erase"), bearing("read", sub=ALICE)):
        has(answer(ask(headers=headers)), state="known", merged_user_ids=["alice-guest"])
    for headers in (bearing(""), bearing("write"), bearing("read", sub=BRUNO), bearing("read", groups=[])):
        assert ALICE not in refusal(ask(headers=headers), 403)
    refusal(ask(), 401)


# write


def test_route_append_events(site, call):
    sent = recalled(user := newcomer())
    has(call("events", sent, user=user), accepted=1, position=position_of(site, sent["event_id"]))


# erase


def test_route_redact_events(site, call):
    site.append([sent := recalled(newcomer(), note="secret")])
    has(call("events/redact", {"event_ids": [sent["event_id"]], "fields": ["note"]}, named=False), events=1)
    assert "secret" not in str(site.rows("projection_engine.journal", event_id=sent["event_id"]))


def test_route_erasure_forecast(call):
    found = call("users/alice/erasure")
    assert found["user_ids"] == [ALICE, "alice-guest"] and found["events"] >= len(ALICES_EVENTS)


def test_route_erase_user(site, call):
    fold_notes(site, noted(user := newcomer(), "note"))
    found = call(f"users/{user}/erase", user=user, status=202)
    has(found, events=1, rows=1)
    assert "BigQuery still has the rows" in str(found["pending"])
    assert site.rows("notes", user_id=user) == []


# read


def sent_by_alice(event_ids):
    """Without the entries of the merge, one of which is under each of her keys."""
    return [one for one in event_ids if not one.startswith(("projections.", "alice-merge"))]


def test_route_list_events(call):
    assert sent_by_alice(column(call("events?user_id=alice"), "event_id")) == ALICES_EVENTS


def test_route_count_events(api, call):
    assert call("event-count?user_id=alice")["total"] == len(answer(api.get("/api/events?user_id=alice"))["items"])


def test_route_show_event(call):
    found = call("events/alice-mistake?user_id=alice")
    assert (found["corrected"], [one["event_id"] for one in found["corrections"]]) == ("voided", ["alice-void"])


def test_route_event_changes(site, call):
    [change] = call(f"changes/{position_of(site, 'alice-note')}")["changes"]
    has(change, table="notes", kind="new", key={"user_id": ALICE, "text": "alice-note"})


def test_route_wait(site, call):
    position = position_of(site, "alice-note")
    assert call(f"wait?position={position}&user_id=alice") == {"position": position}


def test_route_progress(call):
    has(call("users/alice/progress"), user_id=ALICE, total_reviews=1, total_study_time_minutes=10)


def test_route_due(call):
    assert column(call("users/alice/due"), "title") == ["alice-title"]


def test_route_stats(call):
    [day] = call("users/alice/stats")["items"]
    has(day, user_id=ALICE, date="2024-03-01", recall_quality_4=1, recall_quality_0=0)


def test_route_freshness(call):
    assert call("users/alice/freshness")["holdups"] == ["user:alice is parked in notes; see `projections dlq list`"]


def test_route_user_history(call):
    assert sent_by_alice(step["event"]["event_id"] for step in call("users/alice/history")["items"]) == ALICES_EVENTS


def test_route_past_state(call):
    found = call("users/alice/state?at=2024-03-02")
    assert (found["progress"]["user_id"], found["rows"]["notes"]) == (ALICE, [{"user_id": ALICE, "text": "alice-note"}])


def test_route_export_user(call):
    found = call("users/alice/export")
    assert sent_by_alice(one["event_id"] for one in found["events"]) == ALICES_EVENTS
    assert found["rows"]["notes"] == [{"user_id": ALICE, "text": "alice-note"}]
    assert [(one["name"], one["state"]) for one in found["messages"]] == [("alice-note", "sent")]
    kept = [found[name] and len(found[name]) for name in ("dead_letters", "rejected")]
    assert kept == ([2, 1] if call.token == "API_TOKEN" else [None, None])


def test_route_list_tables(call):
    names = set(column(call("tables", named=False), "name"))
    of_nobody = {"item_mapping", "texts", "notes_per_text"}
    assert names > {"notes", "notes_per_user", "user_progress_view"}
    assert names & of_nobody == (set() if call.token == "user" else of_nobody)


def test_route_read_table(call):
    assert call("tables/notes?user_id=alice")["items"] == [{"user_id": ALICE, "text": "alice-note"}]


def test_route_list_group_kinds(call):
    assert column(call("groups/kinds", named=False), "name") == ([] if call.token == "user" else ["writers"])


def test_route_list_groups(call):
    found = call("groups?kind=writers&search=alice-note", named=False)
    assert column(found, "members") == ([] if call.token == "user" else [1])


def test_route_list_members(call):
    found = call("groups/members?group=writers:alice-note", named=False, status=403 if call.token == "user" else 200)
    assert (ALICE in str(found)) == (call.token != "user")


def test_route_show_map(call):
    assert {one["name"]: one["source"] for one in call("map")["items"]}["told"] == "notes"


def test_route_show_inbox(call):
    has(call("inbox"), paused=[], waiting_exact=True)


def test_route_list_inbox(call):
    has(call("inbox/entries"), next_cursor=None)


def test_route_sync_tables(call):
    found = call("sync", {"tables": ["notes"], "user_id": ALICE})["tables"]
    assert found == {
        "notes": {"rows": {'["alice","alice-note"]': {"user_id": ALICE, "text": "alice-note"}}, "deleted": []}
    }


def test_route_live_from_cursor(call):
    first = call("live?table=notes&user_id=alice", {"cursor": ""}, read=lambda response: next(frames_of(response)))
    assert list(first["data"]["rows"]) == ['["alice","alice-note"]']


def through(last, frames):
    """The data of each frame up to the first that holds the text `last`."""
    seen = []
    while last not in str(seen[-1:]):
        seen.append(next(frames)["data"])
    return seen


def journaled(seen):
    return sent_by_alice(data["event"]["event_id"] for data in seen if "event" in data)


def test_route_live(call):
    path = "live?source=journal&after=0&user_id=alice"
    assert journaled(call(path, read=lambda response: through("alice-failure", frames_of(response)))) == ALICES_EVENTS


def token_in(headers):
    return headers.get("Authorization", "").removeprefix("Bearer ")


def test_route_live_socket(api):
    query = "source=journal&after=0&user_id=alice"
    for headers, status, cause in refused_tokens("read", ALICE, limited=True):
        with socket_to(api, query, token_in(headers)) as (link, frames):
            assert (only := next(frames))["event"] == "refused" and only["data"]["detail"].startswith(cause)
            with pytest.raises(ConnectionClosed):
                next(frames)
        assert link.close_code == 4000 + status
    for token in (TOKEN, token_in(bearing("read")), token_in(bearing("read", sub=ALICE))):
        with socket_to(api, query, token) as (_, frames):
            seen = through("alice-failure", frames)
        assert journaled(seen) == ALICES_EVENTS and BRUNO not in str(seen)


# operate: the journal and users


def test_route_void_events(api, site, call):
    site.append([sent := recalled(newcomer())])
    has(call("events/void", {"event_ids": [sent["event_id"]]}), corrected=1, rejected=0)
    assert answer(api.get(f"/api/events/{sent['event_id']}"))["corrected"] == "voided"


def test_route_restore_events(api, site, call):
    site.append([sent := recalled(newcomer()), voided(sent)])
    has(call("events/restore", {"event_ids": [sent["event_id"]]}), corrected=1, rejected=0)
    assert answer(api.get(f"/api/events/{sent['event_id']}"))["corrected"] is None


def test_route_readmit_user(site, call):
    tombstones.add_finished(site.service.database, {digest_of(f"user:{(user := newcomer())}").hex(): None})
    has(found := call(f"users/{user}/readmit"), changed=True)
    assert tombstones.readmissions(site.service.database, [f"user:{user}"]) == {
        f"user:{user}": datetime.fromisoformat(found["since"])
    }


def test_route_merge_user(site, call):
    site.append([sent := recalled(guest := newcomer())])
    has(call(f"users/{guest}/merge", {"into_user_id": (user := newcomer())}), events=1, done=True)
    assert site.rows("projection_engine.journal", event_id=sent["event_id"])[0]["ordering_key"] == f"user:{user}"


def test_route_unmerge_user(site, call):
    site.append([sent := recalled(guest := newcomer()), merged(guest, user := newcomer())])
    has(call(f"users/{guest}/unmerge", {}), from_user_id=user, merges=1, done=True)
    assert site.rows("projection_engine.journal", event_id=sent["event_id"])[0]["ordering_key"] == f"user:{guest}"


def test_route_list_event_types(call):
    [typo] = [one for one in call("event-types")["items"] if one["event_type"] == "ItemRecaled"]
    assert (typo["events"], len(typo["notices"])) == (2, 1)


def test_route_list_notices(call):
    [notice] = call("notices")["items"]
    has(notice, event_type="ItemRecaled", count=2, event_id="alice-typo")


def test_route_list_gaps(call):
    found = call("gaps")
    assert (column(found, "aggregate_id"), column(found, "missing_to")) == (["bruno-stream", "alice-stream"], [2, 2])


def test_route_list_actions(api, call):
    api.post("/api/projectors/notes/resume", headers=bearing("operate", name=(who := newcomer())))
    has(call("actions")["items"][0], who=f"token {who}", action="resume", outcome="done")


def test_route_status(call):
    found = call("status")
    assert (found["reactions"].keys(), found["live"].keys()) == ({"told", "copy"}, {"echo", "activity"})
    assert found["bigquery"]["last_sync_at"]


# operate: dead letters and rejected messages


def letter_of(site, user):
    return site.rows("projection_engine.dead_letters", ordering_key=f"user:{user}", projector="notes")[0]


def parked_newcomer(site):
    fold_notes(site, failure(user := newcomer()), noted(user, "later"))
    return user


def texts_of(site, user):
    return [row["text"].removeprefix(f"{user}-") for row in site.rows("notes", user_id=user)]


def test_route_list_dead_letters(call):
    assert sorted(column(call("dead-letters?user_id=alice"), "event_id")) == ["alice-failure", "alice-recall"]


def test_route_show_dead_letter(site, call):
    assert "ValueError: cannot take alice-failure" in call(f"dead-letters/{letter_of(site, ALICE)['id']}")["traceback"]


def test_route_retry_dead_letters(site, call):
    notes.failing.remove(f"{(user := parked_newcomer(site))}-failure")
    assert column(call("dead-letters/retry", {"user_id": user}), "outcome") == ["released"]
    assert texts_of(site, user) == ["failure", "later"]


def test_route_discard_dead_letters(site, call):
    assert column(call("dead-letters/discard", {"user_id": (user := parked_newcomer(site))}), "outcome") == ["released"]
    assert texts_of(site, user) == ["later"]


def test_route_list_rejected(call):
    [found] = call("rejected?user_id=alice")["items"]
    assert found["user_ids"] == [ALICE] and "recall_quality" in found["reason"]


def test_route_show_rejected(site, call):
    number = site.value("SELECT id FROM projection_engine.rejected WHERE 'alice' = ANY(user_ids)")
    assert "alice-nonsense" in call(f"rejected/{number}")["data"]


def test_route_dismiss_rejected(site, call):
    site.append([recalled(user := newcomer(), quality=9)])
    has(call("rejected/dismiss", {"user_id": user}), dismissed=1, closed=0, waiting=0)
    assert site.value("SELECT dismissed FROM projection_engine.rejected WHERE %s = ANY(user_ids)", [user])


def test_route_dismiss_notices(site, call):
    site.append([recalled(newcomer()) | {"event_type": "ItemStudid"}])
    has(call("notices/dismiss", {"event_type": "ItemStudid"}), dismissed=1, renewed=0)
    assert site.rows("projection_engine.notices", event_type="ItemStudid") == []


def test_route_retry_rejected(site, call):
    sent = recalled(user := newcomer())
    site.append([sent | {"recall_quality": 9}])
    site.sql("UPDATE projection_engine.rejected SET data = %s WHERE %s = ANY(user_ids)", [json.dumps(sent), user])
    has(call("rejected/retry", {"user_id": user}), accepted=1, rejected=0)
    assert position_of(site, sent["event_id"])


# operate: projectors


def stats_projector(site):
    return site.rows("projection_engine.projectors", name="stats")[0]


def set_paused(site, why):
    site.sql("UPDATE projection_engine.projectors SET paused = %s WHERE name = 'stats'", [why])


def with_a_row_missing(site):
    fold_notes(site, noted(user := newcomer(), "note"))
    site.sql("DELETE FROM notes WHERE user_id = %s", [user])
    return user


def running_rebuild(site):
    return rebuild_jobs.request(site.service, ["notes"], newcomer())[0]


def test_route_pause(site, call):
    assert call("projectors/stats/pause") == {"projector": "stats", "paused": True}
    assert stats_projector(site)["paused"] == "operator"
    set_paused(site, None)


def test_route_resume(site, call):
    set_paused(site, "operator")
    assert call("projectors/stats/resume") == {"projector": "stats", "paused": False}
    assert stats_projector(site)["paused"] is None


def test_route_set_lanes(site, call):
    lanes = len(site.rows("projection_engine.checkpoints", projector="stats")) + 1
    assert call("projectors/stats/lanes", {"lanes": lanes}, status=202) == {"lanes": lanes}
    assert len(site.rows("projection_engine.checkpoints", projector="stats")) == lanes


def test_route_replay(site, call):
    has(call("replay", {"user_id": (user := with_a_row_missing(site))})["projectors"]["notes"], outcome="mended")
    assert texts_of(site, user) == ["note"]


def test_route_verify(site, call):
    asked = {"projector": "notes", "user_id": (user := with_a_row_missing(site)), "repair": True}
    has(call("verify", asked)["report"], differing=1, repaired=1)
    assert texts_of(site, user) == ["note"]


def test_route_verify_outcome(api, site, call):
    first = answer(api.post("/api/verify", json={"projector": "notes", "user_id": with_a_row_missing(site)}))
    assert call(f"verify/{first['id']}") == first and first["report"]["differing"] == 1


def test_route_start_rebuilds(site, call):
    [started] = call("rebuilds", {"projectors": ["notes"], "user_id": (user := newcomer())}, status=202)["items"]
    has(site.rows("projection_engine.rebuilds", id=started["id"])[0], state="running", ordering_key=f"user:{user}")


def test_route_list_rebuilds(site, call):
    [found] = call(f"rebuilds?id={(number := running_rebuild(site))}")["items"]
    has(found, id=number, projector="notes", state="running")


def test_route_cancel_rebuilds(site, call):
    [found] = call("rebuilds/cancel", {"id": (number := running_rebuild(site))})["items"]
    has(found, id=number, state="cancelled")


# operate: reactions


def reaction(site, name):
    return site.rows("projection_engine.reactions", name=name)[0]


def test_route_list_reactions(call):
    assert [(one["name"], one["totals"]["sent"]) for one in call("reactions")["items"]] == [("copy", 2), ("told", 2)]


def test_route_user_messages(call):
    [found] = call("users/alice/messages")["items"]
    has(found, reaction="told", name="alice-note", state="sent")


def test_route_pause_reaction(site, call):
    site.sql("UPDATE projection_engine.reactions SET paused = false")
    assert call("reactions/told/pause") == {"projector": "told", "paused": True}
    assert reaction(site, "told")["paused"]


def test_route_resume_reaction(site, call):
    site.sql("UPDATE projection_engine.reactions SET paused = true WHERE name = 'told'")
    assert call("reactions/told/resume") == {"projector": "told", "paused": False}
    assert not reaction(site, "told")["paused"]


def test_route_resend_mirror(site, call):
    site.sql("UPDATE projection_engine.reactions SET backfill_after = NULL")
    assert call("reactions/copy/resend") == {"reaction": "copy", "resending": True}
    assert reaction(site, "copy")["backfill_after"] == ""


# operate: BigQuery


def failed_row(site):
    """The id of the only one."""
    site.append([created(newcomer())])
    site.sql("DELETE FROM projection_engine.bq_sync_queue WHERE sync_status = 'failed'")
    return site.value("""
        UPDATE projection_engine.bq_sync_queue SET sync_status = 'failed', invalid = true, last_error = 'not wanted'
        WHERE id = (SELECT max(id) FROM projection_engine.bq_sync_queue) RETURNING id
    """)


def test_route_sync_status(bigquery, call):
    found = call("bq-sync/status")
    assert found["enabled"] and found["queueStats"]["completed"] == sum(map(len, bigquery.rows.values())) > 0


def test_route_flush(site, bigquery, call):
    site.append([created(item := newcomer())])
    found = call("bq-sync/flush")
    assert found["ok"] and found["flushedCount"] and (item,) in bigquery.latest("item_mapping", "item_id")


def test_route_backfill(site, call):
    before, rows = len(queue(site)), len(site.rows("item_mapping"))
    assert call("bq-sync/backfill", {"tables": ["item_mapping"]}) == {"queued": {"item_mapping": rows}}
    assert len(queue(site)) == before + rows


def test_route_list_failed_rows(site, call):
    number = failed_row(site)
    [found] = call("bq-sync/failed")["items"]
    has(found, id=number, table="item_mapping", error="not wanted")


def test_route_retry_rows(site, call):
    assert call("bq-sync/retry", {"ids": [number := failed_row(site)]}) == {"ok": True, "retriedCount": 1}
    assert queue(site, id=number)[0]["sync_status"] == "pending"


def test_route_clear_failed_rows(site, call):
    number = failed_row(site)
    assert call("bq-sync/failed") == {"ok": True, "clearedCount": 1, "keptCount": 0}
    assert queue(site, id=number) == []


# A token that is for one user


@pytest.mark.parametrize(
    "path",
    [
        *("users/-/progress?user_id=bruno", "users/bruno-guest/progress", "events?ordering_key=user:bruno"),
        *("events?ordering_key=item:bruno-item", "events/bruno-note?user_id=bruno", "changes/1"),
        *("tables/notes?user_id=alice&user_id=bruno", "tables/notes?user_id.eq=bruno", "tables/item_mapping"),
        *("tables/texts", "tables/notes_per_text", "live?source=activity", "live?source=echo&user_id=bruno"),
        *("live?table=notes&user_id=bruno", "live?table=item_mapping&ordering_key=item:bruno-item"),
    ],
)
def test_a_users_token_is_refused_however_another_is_named(api, path):
    with api.stream("GET", f"/api/{path}", headers=AS_ALICE) as response:
        assert response.status_code == 403
        assert "token is for" in (text := response.read().decode()) and BRUNO not in text


def test_a_users_token_gets_only_that_users_rows_of_every_table_and_of_its_stream(api):
    names = column(answer(api.get("/api/tables", headers=AS_ALICE)), "name")
    with api.stream("GET", "/api/live", params={"table": names}, headers=AS_ALICE) as response:
        streamed = {one["data"]["table"]: one["data"]["rows"] for one in islice(frames_of(response), len(names))}
    for name in names:
        every = answer(api.get(f"/api/tables/{name}", params={"user_id": [ALICE, BRUNO]}))["items"]
        own = [row for row in every if row["user_id"] == ALICE]
        assert 0 < len(own) < len(every), f"give both users rows in {name}"
        assert answer(api.get(f"/api/tables/{name}", headers=AS_ALICE))["items"] == own
        assert list(streamed[name].values()) == own


def test_a_users_token_gets_no_further_by_a_filter_or_by_anothers_cursor(api):
    cursor = answer(api.get("/api/tables/notes?limit=1"))["next_cursor"]
    for query in ("user_id.gt=alice", "text=bruno-note", "user_id=alice&user_id.eq=bruno"):
        assert answer(api.get(f"/api/tables/notes?{query}", headers=AS_ALICE))["items"] == []
    assert BRUNO not in api.get("/api/tables/notes", params={"cursor": cursor}, headers=AS_ALICE).text
    assert answer(api.get("/api/events?item_id=bruno-item", headers=AS_ALICE))["items"] == []
    assert "has not arrived" in refusal(api.get("/api/wait?event_id=bruno-note&timeout=0", headers=AS_ALICE), 409)


def test_a_users_token_finds_its_own_event_among_others_with_the_id(site, api):
    own = newcomer()
    fold_notes(site, *(noted(user, "note") | {"event_id": "shared"} for user in (newcomer(), own)))
    headers = bearing("read", sub=own)
    found = answer(api.get("/api/events/shared", headers=headers))
    assert found["ordering_key"] == f"user:{own}"
    assert answer(api.get("/api/wait?event_id=shared", headers=headers))["position"] == found["position"]
    for path in ("shared", f"shared?position={found['position']}"):
        assert own not in refusal(api.get(f"/api/events/{path}", headers=AS_ALICE), 404)


def test_a_users_token_is_limited_to_that_user_where_it_names_nobody(site, api):
    assert sent_by_alice(column(answer(api.get("/api/events", headers=AS_ALICE)), "event_id")) == ALICES_EVENTS
    head = position_of(site, "alice-failure")
    for path in (f"wait?position={head}", f"tables/notes?min_position={head}"):
        assert refusal(api.get(f"/api/{path}", headers=AS_ALICE), 409).startswith("user:alice is parked")


@pytest.mark.parametrize("source", ["journal", "echo"])
def test_a_users_token_follows_only_that_users_events_and_updates(site, api, source):
    user, other = newcomer(), newcomer()  # An earlier test's erasure may have emptied the live projector's buffer.
    fold_notes(site, noted(other, "note"), noted(user, "note"))
    with listening(api, source=source, after=0) as frames:
        assert f"{other}-note" in str(through(f"{user}-note", frames))
    with listening(api, bearing("read", sub=user), source=source, after=0) as frames:
        assert f"{other}-note" not in str(through(f"{user}-note", frames))


def test_a_users_token_follows_only_that_users_changes_of_rows(site, api):
    with api.stream("GET", "/api/live?table=notes", headers=bearing("read", sub=(user := newcomer()))) as response:
        assert through("reset", frames := frames_of(response))[-1]["rows"] == {}
        fold_notes(site, noted(other := newcomer(), "note"), noted(user, "note"))
        assert other not in str(through(f"{user}-note", frames))


@pytest.mark.parametrize(
    "other",
    [
        recalled(BRUNO),
        created(),
        merged(ALICE, BRUNO),
        merged(BRUNO, ALICE),
        voided({"user_id": f"{ALICE}-guest", "event_id": f"{ALICE}-merge"}),
        voided(recalled(BRUNO)),
        amended(recalled(BRUNO)),
    ],
)
def test_a_users_token_writes_nothing_unless_all_is_that_users(api, state, other):
    before = state()
    assert "Nothing was stored" in refusal(
        api.post("/api/events", json=[recalled(ALICE), other], headers=AS_ALICE), 403
    )
    assert state() == before


def test_a_users_token_cannot_reach_another_by_a_void_or_a_kept_rejection(site, api):
    fold_notes(site, target := noted(other := newcomer(), "note"))
    sent = [voided(target | {"user_id": (user := newcomer())}), recalled(other, at="2999-01-01T00:00:00Z")]
    receipt = answer(api.post("/api/events", json=sent, headers=bearing("write", sub=user)))
    assert receipt["accepted"] == 1 and "future" in receipt["rejections"][0]["reason"]
    fold_notes(site)
    assert answer(api.get(f"/api/events/{target['event_id']}"))["corrected"] is None
    assert texts_of(site, other) == ["note"]
    assert answer(api.get(f"/api/rejected?user_id={other}"))["total"] == 0


def test_only_the_named_origins_may_call_and_they_can_read_a_refusal(stranger):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, allowed in ((ORIGIN, ORIGIN), ("https://other.test", None)):
        for response in (
            stranger.options("/api/events", headers=asked | {"Origin": origin}),
            stranger.get("/api/tables", headers={"Origin": origin}),
        ):
            assert response.headers.get("access-control-allow-origin") == allowed
