"""What streams and waits may hold of a server, for each user and in all."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse, IncompleteRead
from itertools import islice
from unittest import mock

import pytest
from websockets.sync.client import connect

from tasks.journal import cursors
from tasks.journal.cursors import Cursor, Interest
from tasks.queries import row_watches
from tests.events import event, merged, studied, voided
from tests.site import PATIENCE_SECONDS, until
from tests.workers.http.serving import answer, bearing, frames_of, listening, refusal, serving, socket_to
from workers.http import quotas

LARGE = 600_000
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": 13}
UPGRADE |= {"Sec-WebSocket-Key": "A" * 22 + "=="}


@pytest.fixture(scope="module")
def api(site):
    """A user may have 2 streams, 1 wait, 3 rows and one large chunk. All together may have four times as much."""
    limits = {"STREAMS_OF_A_USER": 2, "MAX_ROWS": 12, "MAX_BYTES": 4 * LARGE, "SPARE_LOGINS": 2}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in limits.items():
            patch.setattr(quotas, name, value)
        with serving(site, MAX_STREAMS=8, MAX_WAITS=4, TIMING__ROW_RECHECK=3600) as api:
            yield api


@pytest.fixture(autouse=True)
def all_is_given_back(api):
    yield
    until(lambda: not any(used(api).values()))


def used(api):
    return {name: one["used"] for name, one in answer(api.get("/api/status"))["quotas"].items()}


def as_user(user):
    return bearing("read", sub=user)


def token_of(user):
    return as_user(user)["Authorization"].split()[1]


@contextmanager
def not_reading(api, query, headers, path="/api/live"):
    with socket.socket() as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
        link.settimeout(PATIENCE_SECONDS)
        link.connect((api.base_url.host, api.base_url.port))
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        link.sendall(f"GET {path}?{query} HTTP/1.1\r\nHost: localhost\r\n{lines}\r\n".encode())
        assert link.recv(12, socket.MSG_PEEK)[9:] in (b"200", b"101")
        yield link


def read_at_last(link):
    """Its whole frames, until the server cuts it off."""

    class Body(HTTPResponse):
        def iter_bytes(self):
            with suppress(IncompleteRead, ConnectionError):
                yield from iter(self.read1, b"")

    (body := Body(link)).begin()
    with body:
        yield from frames_of(body)


def append_large(site, user, count):
    """Returns the positions."""
    last = site.append([studied(user, padding="x" * LARGE) for _ in range(count)]).position
    return list(range(last - count + 1, last + 1))


def start_sessions(site, user, count, size=1):
    kind = "LearningSessionStarted"
    site.append(event(kind, user_id=user, session_id=f"s{n}", session_type="x" * size) for n in range(count))
    site.project()


def test_a_user_s_streams_of_every_kind_token_and_merged_id_count_together(site, api):
    with listening(api, as_user("ann")), socket_to(api, "table=user_streak_view", token_of("guest")) as (_, rows):
        assert next(rows)["event"] == "rows"
        site.append([merge := merged("guest", "ann")])
        refused = api.get("/api/live", headers=as_user("guest"))
        assert "limit of 2 streams" in refusal(refused, 429) and refused.headers["retry-after"] == "5"
        with socket_to(api, "", token_of("ann")) as (_, frames):
            assert {"status": 429, "retry_after": 5}.items() <= next(frames)["data"].items()
        site.append([voided(merge)])
        with listening(api, as_user("ann")), listening(api, as_user("guest")):
            assert used(api)["streams"] == 4


def test_a_full_server_says_so_and_still_serves_operators_and_appends(site, api):
    with ExitStack() as streams:
        for _ in range(8):
            streams.enter_context(listening(api, bearing("read"), source="journal"))
        refused = api.get("/api/live", headers=as_user("late"))
        assert "limit of 8 streams" in refusal(refused, 503) and refused.headers["retry-after"] == "5"
        until(lambda: "reached its limit of 8 streams" in site.cli("status", status=None).output)
        with listening(api, source="journal") as frames, listening(api, source="journal"):
            answer(api.post("/api/events", json=(sent := studied())))
            assert next(frames)["data"]["event"] == sent
            assert api.get("/api/live").status_code == 503


def test_the_socket_that_has_sent_no_token_for_longest_gives_way(api):
    with ExitStack() as sockets:
        url = f"{api.base_url}/api/live/ws?source=journal".replace("http", "ws", 1)
        oldest, _ = (sockets.enter_context(connect(url, proxy=None)) for _ in range(2))
        with socket_to(api, "source=journal") as (_, frames):
            assert next(frames)["event"] == "ready"
        assert "2 sockets that have sent no token" in json.loads(oldest.recv(PATIENCE_SECONDS))["data"]["detail"]


def test_a_user_s_waits_are_bounded_and_a_read_that_need_not_wait_is_not_counted(site, api):
    site.project()
    head, headers = answer(api.get("/api/status"))["position"], as_user("wes")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(api.get, f"/api/wait?position={head + 1}&timeout=60", headers=headers)
        until(lambda: used(api)["waits"] == 1)
        for path in ("wait?position", "users/wes/progress?min_position", "tables/user_streak_view?min_position"):
            assert "limit of 1 waiting" in refusal(api.get(f"/api/{path}={head + 1}", headers=headers), 429)
        answer(api.get(f"/api/wait?position={head}", headers=headers))
        assert "ran out" in refusal(api.get(f"/api/wait?position={head + 1}&timeout=0.1", headers=as_user("bo")), 409)
        site.append([studied()])
        answer(waiting.result())


def test_a_user_who_follows_too_many_rows_is_dropped_and_others_are_not(site, api):
    start_sessions(site, "gil", 4)
    with socket_to(api, "table=learning_session_view", token_of("gil")) as (_, frames):
        assert "limit of 3 followed rows" in next(frames)["data"]["reason"]
    with socket_to(api, "table=learning_session_view&user_id=gil") as (_, frames):
        assert len(next(frames)["data"]["rows"]) == 4


@pytest.mark.slow
@pytest.mark.parametrize("query", ["source=journal&after=0", "table=learning_session_view"])
@pytest.mark.parametrize("transport", ["events", "socket"])
def test_a_user_who_does_not_read_holds_one_chunk_and_delays_only_their_own_streams(site, api, query, transport):
    start_sessions(site, user := f"{transport} {query}", 2, LARGE)
    path, headers = ("/api/live/ws", UPGRADE) if transport == "socket" else ("/api/live", {})
    with ExitStack() as stalled:
        stalled.enter_context(not_reading(api, query, as_user(user) | headers, path))
        held = until(lambda: (size := used(api)["unsent_bytes"]) > LARGE and size)
        with not_reading(api, query, as_user(user)) as second, listening(api, as_user("quick")) as frames:
            for _ in range(3):
                site.append([sent := studied("quick")])
                assert next(frames)["data"]["event"] == sent
            until(lambda: used(api)["unsent_bytes"] == held)
            stalled.close()
            assert any("x" * LARGE in str(frame) for frame in read_at_last(second))


@pytest.mark.slow
def test_a_change_of_rows_that_finds_no_room_comes_later_as_a_reset(site, api):
    query, token = "table=learning_session_view", token_of("duo")
    with socket_to(api, query, token) as (_, first), socket_to(api, query, token) as (_, second):
        assert next(first)["data"]["rows"] == next(second)["data"]["rows"] == {}
        with mock.patch.object(quotas.Usage, "has_room", property(lambda own: not own.quotas.unsent.used)):
            start_sessions(site, "duo", 1)
            updates = [next(first)["data"], next(second)["data"]]
    assert [(len(one["rows"]), one["reset"]) for one in updates] == [(1, False)] * 2


@pytest.mark.slow
def test_users_who_do_not_read_hold_no_more_than_the_limit_in_all_and_leave_room_for_operators(site, api):
    with ExitStack() as stalled:
        for user in "abcdef":
            append_large(site, user, 2)
            stalled.enter_context(not_reading(api, "source=journal&after=0", as_user(user)))
        until(lambda: "unsent bytes" in site.cli("status", status=None).output)
        with listening(api, source="journal") as frames:
            site.append([sent := studied()])
            assert next(frames)["data"]["event"] == sent
        assert used(api)["unsent_bytes"] // LARGE == 4


@pytest.mark.slow
@pytest.mark.parametrize(("path", "headers"), [("/api/live", {}), ("/api/live/ws", UPGRADE)], ids=["events", "socket"])
def test_a_client_that_reads_slowly_gives_way_when_it_fills_the_server(site, path, headers, monkeypatch):
    monkeypatch.setattr(quotas, "MAX_BYTES", 2**20)
    start = site.append(studied("sloth", padding="x" * 8000) for _ in range(1000)).position - 1000
    with serving(site, TIMING__SLOW_CLIENT=1.5) as api, listening(api, as_user("quick"), source="journal") as frames:
        with not_reading(api, f"source=journal&after={start}", bearing("read") | headers, path) as link:
            until(lambda: link.recv(2**14) and used(api)["unsent_bytes"] > 2**20)
            site.append([sent := studied("quick")])
            with suppress(ConnectionError):
                until(lambda: not link.recv(2**16))  # This reads at the pace of a slow link, until it is cut off.
        assert next(frames)["data"]["event"] == sent


@pytest.mark.slow
def test_a_client_that_is_cut_off_loses_nothing_when_it_resumes(site):
    positions = [site.append([studied("cy")]).position, *append_large(site, "cy", 4)]
    with serving(site, TIMING__SLOW_CLIENT=0.5) as api:
        with not_reading(api, "source=journal&after=0", as_user("cy")) as link:
            until(lambda: used(api)["streams"] == 0)
            got = [int(frame["id"]) for frame in read_at_last(link) if frame["event"] == "journal"]
        assert 0 < len(got) < len(positions)
    with serving(site) as api, listening(api, as_user("cy") | {"Last-Event-ID": str(got[-1])}) as frames:
        assert got + [int(frame["id"]) for frame in islice(frames, len(positions) - len(got))] == positions


@pytest.mark.slow
def test_a_socket_that_sends_pings_and_reads_no_pongs_is_cut_off(api):
    ping = b"\x89\xfd" + bytes(4 + 125)
    with not_reading(api, "", UPGRADE, "/api/live/ws") as link, pytest.raises(ConnectionError):
        for _ in range(200):
            link.sendall(ping * 1000)


@pytest.mark.slow
def test_one_person_s_catch_up_reads_leave_room_in_the_page_for_others(site):
    positions, small = append_large(site, "hog", 20), site.append([studied("zoe")]).position
    behind = [*(Cursor(Interest("user:hog"), one - 1) for one in positions), Cursor(Interest("user:zoe"), 0)]
    steps = cursors.advance(site.service.database, behind, False).steps
    assert [one.position for passed, _ in steps.values() for one in passed] == [*positions[:4], small]


@pytest.mark.slow
def test_rows_that_are_too_large_to_read_at_once_are_refused_with_the_cause(site, api, monkeypatch):
    monkeypatch.setattr(row_watches, "MAX_BYTES", 2 * 2**20)
    start_sessions(site, "huge", 4, LARGE)
    with socket_to(api, "table=learning_session_view&user_id=huge") as (_, frames):
        assert "over 2 MB of rows" in next(frames)["data"]["reason"]
