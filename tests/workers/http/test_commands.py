"""Dead letters, rebuild and verify, done by a real worker."""

import signal
from uuid import uuid4

import pytest

from tasks.operations import verification
from tests.events import recalled
from tests.site import until
from tests.workers.http.serving import answer, bearing, refusal, serving
from workers import bootstrap


@pytest.fixture(scope="module")
def api(site, trail):
    site.worker(concurrency=1)
    with serving(site) as api:
        yield api


def projected(api, *events):
    position = answer(api.post("/api/events", json=events))["position"]
    answer(api.get("/api/wait", params={"position": position, "user_id": events[0]["user_id"], "timeout": 60}))


def dead_letter(api, trail, user):
    """The letter of an event that fails, and the event that waits behind it."""
    trail.break_on(failing := recalled(user))
    api.post("/api/events", json=[failing, held := recalled(user)])
    [letter] = until(lambda: answer(api.get("/api/dead-letters", params={"user_id": user}))["items"])
    return letter, held


def outcomes(response):
    return [one["outcome"] for one in answer(response)["items"]]


@pytest.mark.slow
def test_a_dead_letter_is_shown_and_goes_through_once_its_cause_is_mended(api, trail):
    letter, held = dead_letter(api, trail, "rita")
    shown = answer(api.get(f"/api/dead-letters/{letter['id']}"))
    assert letter["event_id"] in shown["data"] and "no such luck" in shown["traceback"]
    assert outcomes(api.post("/api/dead-letters/retry", json={"ids": [letter["id"]]})) == ["failed"]
    trail.fix()
    assert outcomes(api.post("/api/dead-letters/retry", json={"user_id": "rita"})) == ["released"]
    assert trail.applied()["rita"] == [letter["event_id"], held["event_id"]]


def test_a_discarded_event_is_left_out_and_its_user_goes_on(api, trail):
    letter, held = dead_letter(api, trail, "dan")
    assert outcomes(api.post("/api/dead-letters/discard", json={"ids": [letter["id"]]})) == ["released"]
    assert trail.applied()["dan"] == [held["event_id"]]
    assert [one["id"] for one in answer(api.get("/api/dead-letters?state=discarded"))["items"]] == [letter["id"]]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("dead-letters/discard", {}, 422, "say which"),
        ("dead-letters/discard", {"all": True, "user": "ann"}, 422, "user: Extra"),
        ("dead-letters/discard", {"ids": [], "projector": "trail"}, 422, "ids: List should have at least 1"),
        ("dead-letters/discard", {"ids": [True]}, 422, "ids.0"),
        ("rebuilds/cancel", {"projectors": []}, 422, "projectors: List should have at least 1"),
        ("replay", {"user_id": "ann", "ordering_key": "user:ann"}, 422, "not both"),
        ("dead-letters/retry", {"ids": [999]}, 404, "no dead letter 999"),
        ("projectors/nothing/pause", None, 404, "no projector 'nothing'"),
        ("rebuilds", {"projectors": ["nothing"]}, 404, "no projector 'nothing'"),
        ("verify", {"projector": "nothing"}, 404, "no projector 'nothing'"),
    ],
)
def test_a_command_that_is_unclear_or_names_nothing_is_refused(api, path, body, status, cause):
    assert cause in refusal(api.post(f"/api/{path}", json=body), status)


def test_verify_finds_a_damaged_row_and_a_rebuild_mends_it(site, api):
    projected(api, recalled("vera"))
    site.sql("UPDATE item_progress_view SET total_reviews = 7 WHERE user_id = 'vera'")
    asked = answer(api.post("/api/verify?timeout=60", json={"projector": "progress"}))
    assert asked["report"]["differing"] == 1
    assert answer(api.get(f"/api/verify/{asked['id']}")) == asked

    [started] = answer(api.post("/api/rebuilds", json={"projectors": ["progress"]}), 202)["items"]
    until(lambda: answer(api.get("/api/rebuilds"))["items"] == [])
    [ended] = answer(api.get("/api/rebuilds", params={"id": started["id"]}))["items"]
    assert (ended["state"], ended["rows_changed"]) == ("done", 1)
    assert answer(api.post("/api/verify?timeout=60"))["report"]["differing"] == 0


def test_work_that_is_not_done_yet_can_be_followed_or_cancelled(site, api):
    site.children[0].signal_group(signal.SIGSTOP)
    try:
        unfinished = answer(api.post("/api/verify?timeout=0", json={"projector": "stats"}), 202)
        [started] = answer(api.post("/api/rebuilds", json={"projectors": ["sessions"]}), 202)["items"]
        cancelled = answer(api.post("/api/rebuilds/cancel", json={}))["items"]
    finally:
        site.children[0].signal_group(signal.SIGCONT)
    assert [(one["id"], one["state"]) for one in cancelled] == [(started["id"], "cancelled")]
    assert unfinished["progress"]["state"] == "queued"
    assert answer(api.get(f"/api/verify/{unfinished['id']}?timeout=60"))["finished"]
    assert answer(api.get(f"/api/verify/{uuid4()}"), 202)["progress"]["state"] == "unknown"


def test_a_replay_that_still_fails_is_a_failed_task_and_is_recorded_once_under_its_caller(site, api, trail):
    letter, _ = dead_letter(api, trail, "flo")
    task = bootstrap.broker().app.send_task("projections.replay", kwargs={"user_id": "flo"}, queue="maintenance")
    assert "trail still fails: ValueError" in str(task.get(60, propagate=False)) and task.state == "FAILURE"
    api.post("/api/dead-letters/retry", json={"ids": [letter["id"]]}, headers=bearing("operate", name="kim"))
    by_route, by_task = answer(api.get("/api/actions?limit=2"))["items"]
    assert (by_route["who"], by_route["outcome"], by_task["via"]) == ("token kim", "failed", "task")


def test_a_verify_reports_its_progress_and_says_when_its_list_is_cut(site, api, monkeypatch):
    projected(api, recalled("walt"), recalled("walt", "dog"))
    site.sql("UPDATE item_progress_view SET total_reviews = 7 WHERE user_id = 'walt'")
    monkeypatch.setattr(verification, "KEPT_DIFFERENCES", 1)
    steps = []
    report = verification.verify(site.service, ["progress", "stats"], None, True, lambda *step: steps.append(step))
    assert (report.differing, len(report.differences), report.cut, steps) == (2, 1, True, [(0, 2), (1, 2)])
