"""The load: the standard library's HTTP client, on connections that are kept alive, costs little CPU."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from itertools import count, cycle, islice
from queue import Empty, LifoQueue
from random import Random
from threading import BoundedSemaphore, Event, Lock
from time import perf_counter, sleep
from typing import Any
from urllib.parse import urlsplit
from uuid import uuid4

from benchmarks.release.sides import Running, counted

EVENTS_A_REQUEST = 10
PROBES_A_SECOND = 10
_PROBE_USERS = [f"probe_{number}" for number in range(200)]
_IN_FLIGHT = 16  # The most requests of the load at once. A server that cannot keep up gets a lower rate.
_PATIENCE_SECONDS = 60


class Client:
    """`sent` counts the events that were accepted by type, and `events` counts them all."""

    def __init__(self, stack: Running, lines: Iterator[bytes]) -> None:
        self.sent, self.events = Counter[str](), 0
        self._address = urlsplit(stack.settings["API_URL"]).netloc
        self._headers = {"Authorization": f"Bearer {stack.settings['API_TOKEN']}", "Content-Type": "application/json"}
        self._lines, self._lock = lines, Lock()
        self._free = LifoQueue[HTTPConnection]()
        self._users, self._recalls = cycle(_PROBE_USERS), Counter(_PROBE_USERS)
        self._position = 0
        self._write([_recall(user) for user in _PROBE_USERS])

    def close(self) -> None:
        while not self._free.empty():
            self._free.get().close()

    def wait(self) -> None:
        """Until the tables show all that was sent."""
        self._request("GET", f"wait?position={self._position}&timeout={_PATIENCE_SECONDS}")

    def probe(self, until: Callable[[float], bool]) -> list[float]:
        """Write single events and read each back, until `until(elapsed seconds)`. Returns the seconds that each took.

        A probe does not wait for the one before it and is timed from when it was due, so a stall counts in full.
        """
        began, chance, probes = perf_counter(), Random(0), list[Future[float]]()
        with ThreadPoolExecutor(len(_PROBE_USERS)) as threads:
            while not until(len(probes) / PROBES_A_SECOND):
                # The random part keeps the probes out of step with the load's requests.
                due = began + len(probes) / PROBES_A_SECOND + chance.uniform(0, 0.01)
                sleep(max(0.0, due - perf_counter()))
                probes.append(threads.submit(self._write_and_read, next(self._users), due))
        return [one.result() for one in probes]

    @contextmanager
    def load(self, rate: float) -> Iterator[list[float]]:
        """Send `rate` requests a second during the block. Afterwards the list holds the rate that was achieved."""
        stop, achieved = Event(), list[float]()
        with ThreadPoolExecutor(1) as background:
            sending = background.submit(self._send, rate, stop)
            try:
                yield achieved
            finally:
                stop.set()
        achieved.append(sending.result())

    def _send(self, rate: float, stop: Event) -> float:
        began, room, requests = perf_counter(), BoundedSemaphore(_IN_FLIGHT), list[Future[int]]()
        with ThreadPoolExecutor(_IN_FLIGHT) as threads:
            for number in count():
                if stop.wait(max(0.0, began + number / rate - perf_counter())):
                    break
                if room.acquire(blocking=False):
                    requests.append(threads.submit(self._write, list(islice(self._lines, EVENTS_A_REQUEST))))
                    requests[-1].add_done_callback(lambda _: room.release())
        return len([one.result() for one in requests]) / (perf_counter() - began)

    def _write_and_read(self, user: str, due: float) -> float:
        position = self._write([_recall(user)])
        with self._lock:
            self._recalls[user] += 1
            written = self._recalls[user]
        row = self._request("GET", f"users/{user}/progress?min_position={position}&timeout={_PATIENCE_SECONDS}")
        seconds = perf_counter() - due
        if row["total_reviews"] < written:
            raise SystemExit(f"a read after position {position} shows {row['total_reviews']} of {written} recalls")
        return seconds

    def _write(self, lines: list[bytes]) -> int:
        receipt = self._request("POST", "events", body := b"\n".join(lines))
        if receipt["accepted"] + receipt["duplicate"] != len(lines):  # A request that is sent again has duplicates.
            raise SystemExit(f"not all of {len(lines)} events were accepted: {receipt}")
        with self._lock:
            self.sent += counted(body)
            self.events += len(lines)
            self._position = max(self._position, receipt["position"])
        return receipt["position"]

    def _request(self, method: str, path: str, body: bytes | None = None) -> Any:
        """A 503 is retried, as the API's manual says, and the time for that counts."""
        try:
            connection = self._free.get_nowait()
        except Empty:
            connection = HTTPConnection(self._address, timeout=2 * _PATIENCE_SECONDS)
        deadline = perf_counter() + _PATIENCE_SECONDS
        while True:
            connection.request(method, f"/api/{path}", body, self._headers)
            response = connection.getresponse()
            answer = response.read()
            if response.status != 503 or perf_counter() > deadline:
                break
            sleep(0.1)
        self._free.put(connection)
        if response.status != 200:
            raise SystemExit(f"{method} /api/{path} answered {response.status}: {answer.decode()}")
        return json.loads(answer)


def _recall(user: str) -> bytes:
    envelope = {"event_type": "ItemRecalled", "event_id": str(uuid4()), "occurred_at": "2025-01-14T09:00:00Z"}
    fields = {"user_id": user, "item_id": "itm_1", "progress_id": f"prg_{user}", "recall_quality": 4}
    return json.dumps(envelope | fields).encode()
