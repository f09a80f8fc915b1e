"""Appending at a steady rate, and finding how long each event took to become visible."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from threading import Event, Thread
from time import perf_counter, sleep

from benchmarks.parser import PARSER
from models.events.keys import lane_of
from models.events.message import Message
from tasks.ingest import intake
from tasks.queries.waits import wait_for_projectors
from tasks.runtime.service import Service

_TICK_SECONDS = 0.01
_LOOK_SECONDS = 0.004
_CHECKPOINTS = "SELECT projector, lane, position FROM projection_engine.checkpoints"

# For each projector and lane: each checkpoint position that was observed, and when it was first observed.
Sightings = dict[tuple[str, int], list[tuple[int, float]]]


@dataclass(frozen=True)
class Append:
    started: float
    lines: list[bytes]
    position: int  # The journal position of the last line.


def steady(service: Service, lines: Iterator[bytes], rate: float, until: Callable[[float], bool]) -> Iterator[Append]:
    """Append at `rate`, batching the lines that are due as a bridge would, until `until(elapsed seconds)` is true."""
    began, sent = perf_counter(), 0
    while not until((started := perf_counter()) - began):
        if batch := list(islice(lines, int((started - began) * rate) - sent)):
            receipt = intake.append(service, [Message(line) for line in batch])
            if receipt.accepted != len(batch):
                raise SystemExit(f"only {receipt.accepted} of {len(batch)} events were accepted")
            sent += len(batch)
            yield Append(started, batch, receipt.position)
        sleep(max(0.0, started + _TICK_SECONDS - perf_counter()))


@contextmanager
def watching(service: Service) -> Iterator[Sightings]:
    """A checkpoint moves in the transaction that writes the rows, so once it is visible, the rows are too."""
    seen: Sightings = defaultdict(lambda: [(0, 0.0)])
    stop = Event()

    def watch() -> None:
        with closing(service.database.connect()) as connection:
            connection.autocommit, cursor, last = True, connection.cursor(), False
            while not last:
                last = stop.wait(_LOOK_SECONDS)
                cursor.execute(_CHECKPOINTS)
                now = perf_counter()
                for projector, lane, position in cursor:
                    if position > seen[projector, lane][-1][0]:
                        seen[projector, lane].append((position, now))

    watcher = Thread(target=watch)
    watcher.start()
    try:
        yield seen
        wait_for_projectors(service)
    finally:
        stop.set()
        watcher.join()


def delays(service: Service, appends: Iterable[Append], seen: Sightings) -> Iterator[tuple[str, float]]:
    """Each event's ordering key, and the seconds from the start of its append until the last projector showed it."""
    projectors = service.registry.with_rows()
    for append in appends:
        for position, line in enumerate(append.lines, append.position - len(append.lines) + 1):
            event_type, key = PARSER.route(line) or ("", "")
            lanes = [seen[one.name, lane_of(key, one.lanes)] for one in projectors if event_type in one.event_types]
            yield key, max(lane[bisect_left(lane, (position,))][1] for lane in lanes) - append.started
