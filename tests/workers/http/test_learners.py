"""Reading a learner, and reading your own writes. No worker runs: each test says when the projectors do."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import msgspec
import pytest

from tasks.broker.names import channel
from tasks.queries import waits
from tasks.runtime.wakeups import APPENDED, ROWS_CHANGED
from tests.events import created, recalled, scheduled
from tests.site import until
from tests.workers.http.serving import HOSTILE_IDS, answer, listening, refusal, result, serving, socket_to
from workers import bootstrap


@pytest.fixture(scope="module")
def api(site, trail):
    with serving(site, DATABASE_MAX_CONNECTIONS=4) as api:
        yield api


def send(api, *events):
    return answer(api.post("/api/events", json=events))["position"]


def pages(api, path, limit):
    offset = 0
    while offset is not None:
        page = answer(api.get(path, params={"limit": limit, "offset": offset}))
        yield page["items"]
        offset = page["next_offset"]


def test_progress_is_the_row_of_the_view(site, api):
    send(api, recalled("ann"), recalled("ann", "dog", quality=1), scheduled("ann"))
    site.project()
    [row] = msgspec.to_builtins(site.rows("user_progress_view", user_id="ann"))
    assert answer(api.get("/api/users/ann/progress")) == row
    assert (row["total_items_learned"], row["average_recall_rate"], row["items_overdue"]) == (2, 0.5, 1)


def test_an_unknown_user_has_no_progress_and_empty_lists(api):
    assert "'nobody'" in refusal(api.get("/api/users/nobody/progress"), 404)
    assert list(pages(api, "/api/users/nobody/due", 5)) == list(pages(api, "/api/users/nobody/stats", 5)) == [[]]


def test_due_reviews_come_in_pages_the_oldest_first(site, api):
    due = [scheduled("dee", f"i{day}", f"2024-03-0{day}T09:00:00Z") for day in (3, 1, 4, 2)]
    send(api, *due, scheduled("dee", "later", "2999-01-01T00:00:00Z"), scheduled("other", "i0"), created("i2", "二"))
    site.project()
    found = [[(one["item_id"], one["title"]) for one in page] for page in pages(api, "/api/users/dee/due", 2)]
    assert found == [[("i1", None), ("i2", "二")], [("i3", None), ("i4", None)]]


def test_days_come_in_pages_the_newest_first(site, api):
    send(api, *(recalled("day", at=f"2024-03-0{day}T09:00:00Z") for day in (1, 3, 2)))
    site.project()
    found = [[one["date"] for one in page] for page in pages(api, "/api/users/day/stats", 2)]
    assert found == [["2024-03-03", "2024-03-02"], ["2024-03-01"]]


def test_any_id_can_be_read_by_path_and_by_query(site, api):
    position = send(api, *map(scheduled, HOSTILE_IDS))
    site.project()
    for user in HOSTILE_IDS:
        path = "/api/users/" + quote(user, safe="").replace(".", "%2E")
        assert answer(api.get(f"{path}/progress", params={"min_position": position}))["user_id"] == user
        assert len(answer(api.get(f"{path}/due"))["items"]) == 1
        assert answer(api.get("/api/users/-/progress", params={"user_id": user}))["user_id"] == user


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/api/users/a%00b/progress", "NUL"),
        (f"/api/users/{'x' * 201}/progress", "200 characters"),
        ("/api/users/ann/due?limit=1001", "limit"),
        ("/api/users/ann/due?offset=-1", "offset"),
        ("/api/users/ann/progress?user_id=bob", "`-`"),
        ("/api/users/ann/progress?min_postion=1", "no parameter 'min_postion'; this takes min_position"),
        ("/api/users/ann/progress?min_position=9&min_position=0", "min_position is given 2 times"),
        ("/api/users/%E9/progress", "UTF-8"),
        ("/api/users/-/progress?user_id=%E9", "UTF-8"),
        (f"/api/wait?position={2**63}", "position"),
        ("/api/wait?position=1&timeout=nan", "timeout"),
        ("/api/wait?position=1&event_id=e", "either"),
        ("/api/wait", "either"),
    ],
)
def test_a_bad_request_is_told_its_fault(api, path, cause):
    assert cause in refusal(api.get(path), 422)


def test_reads_wait_for_their_write_and_hold_no_connection_meanwhile(site, api):
    asked = {"min_position": send(api, recalled("wes")), "timeout": 60}
    with ThreadPoolExecutor(12) as pool:
        reads = [pool.submit(api.get, "/api/users/wes/progress", params=asked) for _ in range(12)]
        late = api.get("/api/users/wes/stats", params=asked | {"timeout": 0.3})
        assert "ran out after 0.3 s: no worker serves the queue progress" in refusal(late, 409)
        assert not any(read.done() for read in reads)
        site.project()
        assert [answer(read.result())["total_reviews"] for read in reads] == [1] * 12


def test_a_read_does_not_wait_for_other_users(site, api):
    send(api, recalled("ida"))
    site.project()
    position = send(api, recalled("someone else"))
    assert answer(api.get("/api/users/ida/progress", params={"min_position": position, "timeout": 0}))
    assert answer(api.get("/api/wait", params={"position": position, "user_id": "ida", "timeout": 0}))
    assert "1 event pending" in refusal(api.get("/api/wait", params={"position": position, "timeout": 0}), 409)
    site.project()
    assert answer(api.get("/api/wait", params={"position": position})) == {"position": position}


def test_a_wait_by_event_id_may_start_before_the_event_arrives(site, api):
    event = recalled("eve")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(api.get, "/api/wait", params={"event_id": event["event_id"], "timeout": 60})
        early = api.get("/api/wait", params={"event_id": event["event_id"], "timeout": 0.1})
        assert "has not arrived" in refusal(early, 409)
        position = send(api, event)
        site.project()
        assert answer(waiting.result()) == {"position": position}


def test_a_position_that_does_not_exist_is_not_taken_as_reached(api):
    assert "no position 99999" in refusal(api.get("/api/users/ann/progress?min_position=99999&timeout=0"), 409)


def test_a_pause_ends_the_wait_at_once(api):
    assert result(api.post("/api/projectors/stats/pause")) == {"projector": "stats", "paused": True}
    read = api.get("/api/users/pam/stats", params={"min_position": send(api, recalled("pam")), "timeout": 60})
    assert result(api.post("/api/projectors/stats/resume")) == {"projector": "stats", "paused": False}
    assert "stats is paused" in refusal(read, 409)
    assert "ran out" not in read.text


def test_a_parked_user_is_refused_only_from_the_failed_event_on(api, trail):
    before = send(api, recalled("pat"))
    trail.break_on(failing := recalled("pat"))
    after = send(api, failing, recalled("free"))
    trail.exhaust_retries()
    read = api.get("/api/users/pat/progress", params={"min_position": after, "timeout": 60})
    assert refusal(read, 409).startswith("user:pat is parked in trail")
    assert "parked" in refusal(api.get("/api/wait", params={"event_id": failing["event_id"]}), 409)
    assert answer(api.get("/api/users/pat/progress", params={"min_position": before}))["user_id"] == "pat"
    assert answer(api.get("/api/users/free/progress", params={"min_position": after}))["user_id"] == "free"
    assert answer(api.get("/api/wait", params={"position": before})) == {"position": before}


def test_with_the_learning_models_off_their_routes_say_so_and_the_others_work(site, trail):
    with serving(site, LEARNING_MODELS="false") as api:
        for page in ("progress", "due", "stats"):
            assert "the learning models are off" in refusal(api.get(f"/api/users/ann/{page}"), 404)
        assert "no source 'activity'" in refusal(api.get("/api/live?source=activity"), 404)
        assert answer(api.get("/api/wait?position=0")) == {"position": 0}


def test_a_signal_ends_a_wait_that_would_not_poll_again(site, trail, monkeypatch):
    monkeypatch.setattr("tasks.queries.waits._POLL_SECONDS", 600)
    monkeypatch.setattr("workers.http.context.LOOK_ANYWAY_SECONDS", 600)
    looks, look = [], waits.look
    monkeypatch.setattr(waits, "look", lambda *a, **k: looks.append(found := look(*a, **k)) or found)
    with serving(site) as api, ThreadPoolExecutor() as pool:
        asked = {"min_position": send(api, recalled("sig")), "timeout": 60}
        read = pool.submit(api.get, "/api/users/sig/progress", params=asked)
        until(lambda: len(looks) == 2)  # The second follows the subscription.
        site.project()
        assert answer(read.result(timeout=50))["total_reviews"] == 1


def test_waiting_for_signals_leaves_the_pool_of_redis_to_requests(site, trail):
    with (
        serving(site, REDIS_POOL_SIZE=2) as api,
        listening(api, source="journal"),
        socket_to(api, "table=learning_stats_daily&user_id=ann"),
    ):
        channels = [channel(site.service.broker, name) for name in (APPENDED.task, ROWS_CHANGED)]
        until(lambda: all(count for _, count in site.service.broker.pubsub_numsub(*channels)))
        assert bootstrap.service().broker.ping()
