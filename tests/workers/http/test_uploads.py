"""Clients that send slowly, stop, or compress."""

import gzip
import json
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse

import pytest

from tests.events import recalled
from tests.site import PATIENCE_SECONDS, until
from tests.workers.http.serving import TOKEN, answer, frames_of, listening, refusal, serving
from workers.http import protocol, uploads

LARGE = 2**20
LIVEZ = b"GET /livez HTTP/1.1\r\nHost: localhost\r\n\r\n"


def head(length=LARGE, token=TOKEN):
    framing = f"Content-Length: {length}" if length else "Transfer-Encoding: chunked"
    return (
        f"POST /api/events HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n{framing}\r\n\r\n".encode()
    )


@contextmanager
def sending(api, data):
    with socket.create_connection(("127.0.0.1", api.base_url.port), PATIENCE_SECONDS) as client:
        client.sendall(data)
        yield client


def until_closed(client):
    return b"".join(iter(lambda: client.recv(2**16), b""))


def post_large(api):
    return api.post("/api/events", content=json.dumps(recalled()).ljust(LARGE))


@pytest.mark.parametrize(
    ("sent", "start"),
    [
        (b"", b""),
        (head()[:30], b""),
        (head() + b"{", b"HTTP/1.1 408"),
        (head(None) + b"1\r\n{\r\n", b"HTTP/1.1 408"),
    ],
    ids=["nothing", "half the headers", "part of a body", "part of a chunked body"],
)
@pytest.mark.slow
def test_a_client_that_stops_sending_is_disconnected(site, sent, start):
    limit = "TIMING__UPLOAD_SILENCE" if start else "TIMING__HTTP_HEADERS"
    with serving(site, **{limit: 0.4 if start else 1}) as api, sending(api, sent) as client:
        assert until_closed(client)[:12] == start


@pytest.mark.parametrize(
    ("limit", "token", "status"), [("TIMING__UPLOAD_TOTAL", TOKEN, b"408"), ("TIMING__UPLOAD_SILENCE", "", b"401")]
)
def test_a_body_that_trickles_in_is_cut_off_even_if_it_was_refused(site, limit, token, status):
    received = bytearray()

    def cut_off(client):
        with suppress(BlockingIOError):
            received.extend(client.recv(2**16))
        client.send(b" ")

    with (
        serving(site, **{limit: 0.3}) as api,
        sending(api, head(token=token)) as client,
        pytest.raises(ConnectionError),
    ):
        client.setblocking(False)
        until(lambda: cut_off(client))
    assert received[9:12] == status


def test_a_stream_outlives_the_deadlines(site):
    limits = {"TIMING__UPLOAD_SILENCE": 0.1, "TIMING__HTTP_KEEP_ALIVE": 1, "TIMING__HTTP_HEADERS": 1}
    with serving(site, **limits) as api, listening(api, source="journal") as frames:
        with sending(api, b"") as idle:
            until_closed(idle)
        site.append([event := recalled()])
        assert next(frames)["data"]["event"] == event


def answered(client, request=LIVEZ):
    client.sendall(request)
    (response := HTTPResponse(client)).begin()
    response.read()
    return response.status


@pytest.mark.slow
def test_only_a_connection_between_two_requests_gets_the_keep_alive_which_outlasts_googles_load_balancer(site):
    assert site.service.timing.http_keep_alive > 600
    with serving(site, TIMING__HTTP_HEADERS=1, TIMING__UPLOAD_SILENCE=1) as api, ExitStack() as cleanup:
        idle, refused, pipelined, trickling = (cleanup.enter_context(sending(api, b"")) for _ in range(4))
        assert answered(refused, head(2, "wrong") + b"{") == 401
        refused.sendall(b"}")
        assert answered(idle) == answered(pipelined, LIVEZ + LIVEZ[:9]) == answered(trickling) == 200
        with pytest.raises(ConnectionError):
            until(lambda: trickling.sendall(b"G"))
        assert until_closed(pipelined) == b""
        assert answered(idle) == answered(refused) == 200


def test_the_connection_that_has_been_idle_for_longest_makes_room_for_a_new_one(site, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_IDLE", 2)
    with serving(site) as api, listening(api, source="journal") as frames, sending(api, b"") as oldest:
        assert answered(oldest) == 200
        with sending(api, b"") as second, sending(api, b"") as third:
            assert until_closed(oldest) == b""
            assert answered(second) == answered(third) == 200
        site.append([event := recalled()])
        assert next(frames)["data"]["event"] == event


@pytest.fixture
def room_for_one(monkeypatch):
    monkeypatch.setattr(uploads, "MAX_BYTES_IN_FLIGHT", LARGE)


def test_a_large_body_that_finds_no_room_is_refused_and_small_ones_pass_it(site, room_for_one):
    with serving(site, TIMING__UPLOAD_QUEUE=0.2) as api, sending(api, head() + b" " * (LARGE - 1)):
        refused = until(lambda: (response := post_large(api)).is_error and response)
        assert "no room for 0.2 s" in refusal(refused, 503) and refused.headers["retry-after"]
        assert answer(api.post("/api/events", json=recalled()))["accepted"] == 1


def test_large_bodies_wait_for_memory(site, room_for_one, monkeypatch):
    asked, reserve = [], uploads.Uploads.reserve
    monkeypatch.setattr(uploads.Uploads, "reserve", lambda self, size: asked.append(size) or reserve(self, size))
    with serving(site) as api, ThreadPoolExecutor(4) as pool:
        with sending(api, head() + b" " * (LARGE - 1)):
            until(lambda: asked)
            waiting = [pool.submit(post_large, api) for _ in range(4)]
            until(lambda: len(asked) == 5)
            assert not any(one.done() for one in waiting)
        assert [answer(one.result())["accepted"] for one in waiting] == [1] * 4


def test_a_stream_gives_back_the_room_of_its_body(site, room_for_one):
    url, body = "/api/live?table=user_item_totals&user_id=ann", json.dumps({"cursor": ""}).ljust(LARGE)
    with serving(site, TIMING__UPLOAD_QUEUE=0.2) as api, api.stream("POST", url, content=body) as response:
        assert next(frames := frames_of(response))["event"] == "rows" and frames
        assert answer(post_large(api))["accepted"] == 1


def test_gzip_bodies_are_unpacked_within_the_limits_and_bad_ones_store_nothing(site):
    def post(content, encoding="gzip", path="/api/events"):
        headers = {"Content-Encoding": encoding, "Content-Type": "application/json"}
        return api.post(path, content=content, headers=headers)

    first, second = (gzip.compress(json.dumps(recalled()).ljust(LARGE).encode() + b"\n") for _ in range(2))
    with serving(site) as api:
        for body in (first[:-1], first[:30], first + second[:5]):
            assert "cut short" in refusal(post(body), 400)
        for body in (b"{} " * 9, first[:-8] + bytes(8), first + b"rubbish"):
            assert "not valid gzip" in refusal(post(body), 400)
        assert "'br'; send the body as gzip" in refusal(post(first, "br"), 415)
        assert "10,000 gzip files" in refusal(post(gzip.compress(b"") * 10_001), 413)
        tracemalloc.start()
        try:
            assert "10 MB" in refusal(post(gzip.compress(bytes(LARGE)) * 2000), 413)
            assert tracemalloc.get_traced_memory()[1] < 30 * 2**20
        finally:
            tracemalloc.stop()
        assert answer(post(iter([first[:7], first[7:] + second[:1], second[1:]]), "GZIP"))["accepted"] == 2
        asked = gzip.compress(b'{"tables": ["user_item_totals"], "user_id": "nobody"}')
        assert answer(post(asked, path="/api/sync"))["tables"] == {"user_item_totals": {"rows": {}, "deleted": []}}
