"""Reads over HTTP for a very large learner, and what live clients cost the projectors: `python -m benchmarks.reads`."""

import selectors
import socket
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from threading import Thread
from urllib.parse import urlencode

import click
import httpx
import msgspec

from benchmarks.checking import check
from benchmarks.figures import heading, line, spread, timed
from benchmarks.ground import Ground, command, ground
from benchmarks.peers import floor
from benchmarks.workloads import DEEP, Event, Workload
from workers.local.stack.processes import eventually
from workers.local.stack.stack import Stack

USERS, ITEMS, EVENTS, CLIENTS = 10_000, 20_000, 300_000, 200
_EVENTS_PER_USER = 30
_REQUESTS, _WARM_UP = 300, 10
_ALONE = "no live client"
_AUDIENCES: dict[str, list[dict[str, str]]] = {
    _ALONE: [],
    f"{CLIENTS} clients, a user each": [{"user_id": f"{DEEP.name}_{number}"} for number in range(CLIENTS)],
    f"{CLIENTS} clients of everything": [{}] * CLIENTS,
}
_FRAME = b"event: journal\n"


@click.command()
@click.option("--size", type=click.FloatRange(0.01), default=1.0, show_default=True, help="Scales users and events.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
def main(size: float, rounds: int) -> None:
    with ground() as servers:
        reads(servers, round(USERS * size), round(ITEMS * size))
        live(servers, round(EVENTS * size), rounds)


def reads(servers: Ground, users: int, items: int) -> None:
    heading(f"reads, one at a time: a user with {items:,} items, all overdue, among {users:,} users")
    others = Workload("reads", users, novelty=0.5).write(servers.folder, users * _EVENTS_PER_USER)
    (own := servers.folder / "heavy.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(_heavy_user(items)))
    with servers.running(without=("flower",), metrics_port=0) as stack, _client(stack) as api:
        command(stack, "ingest", others, own, "--wait")
        position = api.get("/health").json()["position"]
        progress, due = (_get(api, f"/api/users/heavy/{what}").json() for what in ("progress", "due"))
        if (progress["total_items_learned"], progress["items_overdue"], len(due["items"])) != (items, items, 100):
            raise SystemExit(f"the user does not have {items:,} overdue items: {progress}")
        for what in ("progress", f"progress?min_position={position}", "due", f"due?offset={items - 100}", "stats"):
            seconds = [timed(partial(_get, api, f"/api/users/heavy/{what}")) for _ in range(_WARM_UP + _REQUESTS)]
            cuts = quantiles(seconds[_WARM_UP:], n=100)
            line(f"/{what}", f"p50 {cuts[49] * 1000:.1f} ms, p95 {cuts[94] * 1000:.1f} ms, of {_REQUESTS}")


def _heavy_user(items: int) -> Iterator[Event]:
    """The events span two years and schedule no review in the future, so that every item is counted as due."""
    for number in range(items):
        at = datetime(2022, 1, 1, tzinfo=UTC) + timedelta(days=730 * number / items)
        item = {"item_id": f"heavy_{number}", "occurred_at": at}
        own = item | {"user_id": "heavy", "progress_id": f"prg_heavy_{number}"}
        schedule = {"scheduled_for": at + timedelta(6), "interval_days": 6, "easiness_factor": 2.5}
        yield item | {"event_type": "VocabularyItemCreated", "event_id": f"title {number}", "title": f"word {number}"}
        yield own | {"event_type": "ItemRecalled", "event_id": f"recall {number}", "recall_quality": 4}
        yield own | {"event_type": "ReviewScheduled", "event_id": f"due {number}", "repetition_number": 2} | schedule


def _client(stack: Stack) -> httpx.Client:
    headers = {"Authorization": f"Bearer {stack.environment['API_TOKEN']}"}
    return httpx.Client(base_url=stack.urls["api"], headers=headers, timeout=30, trust_env=False)


def _get(api: httpx.Client, path: str) -> httpx.Response:
    return api.get(path).raise_for_status()


def live(servers: Ground, events: int, rounds: int) -> None:
    """The server slows its streams while the projectors have a backlog, so also report what the clients received."""
    heading(f"from a file to all read models, with live clients: {events:,} events, {rounds} rounds")
    _, expected = floor.run(servers, file := DEEP.write(servers.folder, events))
    seconds, received = defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        for name, queries in _AUDIENCES.items():
            with servers.running(without=("flower",), metrics_port=0) as stack:
                took, frames = _project(stack, file, queries)
                check(stack.service, expected)
            seconds[name].append(took)
            received[name].append(frames / CLIENTS)
    for name, taken in seconds.items():
        change = f"; {median(seconds[_ALONE]) / median(taken) - 1:+.1%}; each had {median(received[name]):,.0f} events"
        line(name, spread([events / one for one in taken], "events/s") + ("" if name == _ALONE else change))


def _project(stack: Stack, file: Path, queries: Sequence[dict[str, str]]) -> tuple[float, int]:
    with _listening(stack, queries) as counts, _client(stack) as api:
        if not eventually(lambda: _get(api, "/api/status").json()["live"]["activity"]["state"] != "starting", 60):
            raise SystemExit("the activity projector did not start")
        took = timed(lambda: command(stack, "ingest", file, "--wait"))
        if counts["dropped"] or (queries and not counts["frames"]):
            raise SystemExit(f"the live clients were not served: {dict(counts)}")
        return took, counts["frames"]


@contextmanager
def _listening(stack: Stack, queries: Sequence[dict[str, str]]) -> Iterator[Counter[str]]:
    """Bare sockets on one thread, since the clients share the machine with what is measured."""
    counts = Counter[str]()
    with ExitStack() as cleanup, selectors.DefaultSelector() as selector:
        for query in queries:
            connection = cleanup.enter_context(_subscribed(stack, query))
            selector.register(connection, selectors.EVENT_READ, connection.recv)
        (reader := Thread(target=_count_frames, args=[selector, counts])).start()
        try:
            yield counts
        finally:
            counts["stop"] = 1
            reader.join()


def _subscribed(stack: Stack, query: dict[str, str]) -> socket.socket:
    connection = socket.create_connection((stack.settings.bind_host, stack.settings.metrics_port), timeout=30)
    request = f"GET /api/live?{urlencode(query)} HTTP/1.1\r\nHost: localhost\r\n"
    connection.sendall(f"{request}Authorization: Bearer {stack.environment['API_TOKEN']}\r\n\r\n".encode())
    if not (status := connection.recv(4096)).startswith(b"HTTP/1.1 200"):
        raise SystemExit(f"/api/live refused a client: {status!r}")
    return connection


def _count_frames(selector: selectors.BaseSelector, counts: Counter[str]) -> None:
    tails: dict[int, bytes] = defaultdict(bytes)  # A frame's first line may be cut between two reads.
    while not counts["stop"]:
        for key, _ in selector.select(0.1):
            data = key.data(2**18)
            counts["frames"] += (text := tails[key.fd] + data).count(_FRAME)
            tails[key.fd] = text[1 - len(_FRAME) :]
            if not data:
                counts["dropped"] += 1
                selector.unregister(key.fd)


if __name__ == "__main__":
    main()
