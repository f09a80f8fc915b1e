"""GET /api/live."""

import json
import socket
from datetime import UTC, datetime
from itertools import islice

import pytest

from tests.events import recalled, studied
from tests.site import until
from tests.workers.http.serving import HOSTILE_IDS, TOKEN, answer, listening, refusal, serving

ECHO = """
import os
from datetime import datetime
from models import ItemRecalled, ItemStudied, Live

echo = Live("echo", state=list)

@echo.on
def recalled(event: ItemRecalled, seen: list, now: datetime) -> dict:
    print("a fold may print")
    if event.item_id == "deadly":
        os._exit(1)
    seen.append(event.event_id)
    return {"event_id": event.event_id, "seen": len(seen)}

@echo.on
@echo.on
def twice(event: ItemStudied, seen: list, now: datetime) -> str | None:
    return "again" if event.user_id == "twice" else None
"""


@pytest.fixture(scope="module")
def module(site):
    (path := site.folder / "echo.py").write_text(ECHO)
    return path


@pytest.fixture(scope="module")
def api(site, module):
    with serving(site, PROJECTOR_MODULES=module) as api:
        yield api


def events_in(frames, count):
    return [frame["data"]["event"] for frame in islice(frames, count)]


def echo(api):
    return answer(api.get("/api/status"))["live"]["echo"]


def test_events_come_as_they_were_sent_from_the_head_on(site, api):
    before = site.append([recalled()]).position
    events = [recalled(user) for user in HOSTILE_IDS]
    with listening(api, source="journal") as frames:
        site.append(json.dumps(event, indent=1).replace("\n", "\r\n\n").encode() for event in events)
        found = list(islice(frames, len(events)))
    assert [frame["data"]["event"] for frame in found] == events
    assert [int(frame["id"]) for frame in found] == list(range(before + 1, before + 1 + len(events)))


def test_a_client_that_splits_lines_as_python_does_gets_whole_events_updates_and_rows(site, api):
    odd = "a" + "".join(char for char in map(chr, range(0x3000)) if len(f"a{char}b".splitlines()) > 1) + "b"
    event = recalled(odd, odd) | {"event_id": odd}
    start = site.append([json.dumps(event, ensure_ascii=False).encode()]).position - 1
    site.project()

    def first(name, **query):
        with api.stream("GET", "/api/live", params={"user_id": odd} | query) as response:
            lines = response.iter_lines()
            assert f"event: {name}" in lines
            return json.loads(next(lines).removeprefix("data: "))

    assert first("journal", source="journal", after=start)["event"] == event
    assert first("echo", source="echo", after=start)["update"]["event_id"] == odd
    assert [row["item_id"] for row in first("rows", table="item_progress_view")["rows"].values()] == [odd]


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ({"user_id": "a/b"}, [1, 2]),
        ({"event_type": "ItemStudied"}, [0, 2]),
        ({"user_id": "a/b", "event_type": "ItemStudied"}, [2]),
    ],
)
def test_a_filter_lets_through_only_what_matches(site, api, query, wanted):
    events = [studied("a"), recalled("a/b"), studied("a/b"), recalled("c"), last := studied("a/b")]
    with listening(api, source="journal", **query) as frames:
        site.append(events)
        assert events_in(frames, len(wanted) + 1) == [*(events[index] for index in wanted), last]


@pytest.mark.parametrize("query", [{}, {"user_id": "rae"}])
@pytest.mark.slow
def test_a_client_resumes_after_its_last_event_id_with_no_loss_or_repeat(site, api, query):
    events = [studied("rae") for _ in range(2500)]
    start = site.append(events[:5]).position - 5
    with listening(api, source="journal", after=start, **query) as frames:
        *_, last = islice(frames, 3)
    site.append(events[5:])
    with listening(api, {"Last-Event-ID": last["id"]}, source="journal", after=start, **query) as frames:
        assert events_in(frames, len(events) - 3) == events[3:]


@pytest.mark.parametrize(
    ("query", "status", "cause"),
    [
        ("source=nothing", 404, "there are journal, activity, echo"),
        pytest.param("event_type=A&" * 101, 422, "at most 100", id="many types"),
        ("after=99999999", 409, "no position"),
        ("source=activity&user_id=ann", 409, "cannot be filtered"),
    ],
)
def test_a_stream_that_cannot_be_given_is_refused(api, query, status, cause):
    assert cause in refusal(api.get(f"/api/live?{query}"), status)


def test_a_live_projector_s_updates_are_filtered_and_resumable(site, api):
    events = [recalled("liv"), recalled("other"), recalled("liv")]
    with listening(api, source="echo", user_id="liv") as frames:
        site.append(events)
        first, second = islice(frames, 2)
    assert [frame["data"]["update"]["event_id"] for frame in (first, second)] == [
        one["event_id"] for one in events[::2]
    ]
    with listening(api, {"Last-Event-ID": first["id"]}, source="echo", user_id="liv") as frames:
        assert next(frames) == second


@pytest.mark.parametrize("way", ["Last-Event-ID", "after"])
def test_a_client_that_resumes_from_the_journal_s_id_is_told_that_updates_may_be_lost(site, api, way):
    """The journal's event can arrive before its update, and the connection can break between the two."""
    position = site.append([recalled("mixed"), recalled("mixed")]).position - 1
    headers, query = ({}, {way: position}) if way == "after" else ({way: str(position)}, {})
    with listening(api, headers, user_id="mixed", **query) as frames:
        first = next(frames)
    assert (first["event"], first["data"]) == ("missed", {"source": "echo", "through": position})


def test_only_an_event_s_last_update_has_its_id_so_a_resume_skips_none(site, api):
    with listening(api, source="echo", user_id="twice") as frames:
        position = site.append([studied("twice")]).position
        assert [frame.get("id") for frame in islice(frames, 2)] == [None, str(position)]


def test_activity_runs_only_once_somebody_listens_and_knows_the_last_minutes(site, api):
    site.append([studied("now", at=datetime.now(UTC).isoformat())])
    assert answer(api.get("/api/status"))["live"]["activity"]["state"] == "idle"
    with listening(api, source="activity") as frames:
        assert [one["user_id"] for one in next(frames)["data"]["update"]["learners"]] == ["now"]


@pytest.mark.slow
def test_a_client_that_stops_reading_is_dropped_and_delays_no_other(site, module):
    with serving(site, PROJECTOR_MODULES=module, TIMING__SLOW_CLIENT=0.5) as api, socket.socket() as slow:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        slow.connect((api.base_url.host, api.base_url.port))
        request = "GET /api/live?source=journal&source=echo HTTP/1.1\r\nHost: localhost\r\n"
        slow.sendall(f"{request}Authorization: Bearer {TOKEN}\r\n\r\n".encode())
        until(lambda: echo(api)["subscribers"] == 1)
        with listening(api, source="journal", user_id="quick") as frames:

            def dropped():
                site.append([studied(padding="x" * 900_000), event := studied("quick")])
                assert events_in(frames, 1) == [event]
                return echo(api)["subscribers"] == 0

            until(dropped)


def test_a_client_that_would_miss_updates_is_dropped_and_told_of_them_when_it_resumes(site, api, monkeypatch):
    monkeypatch.setattr("workers.http.live_projectors.KEPT_BYTES", 0)
    monkeypatch.setattr("workers.http.event_feed.EventFeed._hand_out", lambda *_: None)
    with listening(api, source="echo") as frames:
        for _ in range(2):
            position = site.append([recalled()]).position
            until(lambda position=position: echo(api)["position"] == position)
        monkeypatch.undo()
        site.append([recalled()])
        assert [frame["event"] for frame in frames] == ["dropped"]
    with listening(api, {"Last-Event-ID": str(position - 2)}, source="echo") as frames:
        missed, kept = islice(frames, 2)
    assert (missed["event"], missed["data"]) == ("missed", {"source": "echo", "through": position - 1})
    assert kept["data"]["position"] == position


@pytest.mark.slow
def test_a_live_projector_that_dies_starts_again_empty(site, api):
    with listening(api, source="echo") as frames:
        deadly = site.append([recalled(item="deadly")]).position
        until(lambda: (state := echo(api))["restarts"] == 1 and state["state"] == "running")
        site.append([event := recalled()])
        assert next(frames)["data"] == {"source": "echo", "through": deadly}
        assert next(frames)["data"]["update"] == {"event_id": event["event_id"], "seen": 1}


def test_the_updates_that_the_server_kept_go_with_an_erasure(site, api):
    until(lambda: echo(api)["state"] == "running")
    with listening(api, source="echo") as frames:
        position = site.append([own := recalled("leaver")]).position
        until(lambda: own["event_id"] in str(next(frames)))
    site.cli("erase", "leaver", "--yes")
    with listening(api, source="echo", after=position - 1) as frames:
        assert next(frames)["event"] == "missed"
        site.append([later := recalled("stayer")])
        assert next(frames)["data"]["update"]["event_id"] == later["event_id"]
