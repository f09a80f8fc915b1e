"""Appending at a steady rate, and finding how long each event took to become visible."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from threading import Event, Thread
from time import perf_counter, sleep

from models.keys import lane_of
from models.message import Message
from models.parsing import route
from tasks import journal
from tasks.service import Service
from tasks.waiting import wait_for_projectors

_TICK_SECONDS = 0.01
_LOOK_SECONDS = 0.004
_CHECKPOINTS = "SELECT projector, lane, position FROM projection_engine.checkpoints"

# For each projector and lane: the positions that it was seen at, and when first.
Sightings = dict[tuple[str, int], list[tuple[int, float]]]


@dataclass(frozen=True)
class Append:
    started: float
    lines: list[bytes]
    position: int  # Of the last line.


def steady(service: Service, lines: Iterator[bytes], rate: float, until: Callable[[float], bool]) -> Iterator[Append]:
    """Like a bridge: each append takes all that has come due since the last. `until` gets the seconds gone by."""
    began, sent = perf_counter(), 0
    while not until((started := perf_counter()) - began):
        if batch := list(islice(lines, int((started - began) * rate) - sent)):
            receipt = journal.append(service, [Message(line) for line in batch])
            if receipt.accepted != len(batch):
                raise SystemExit(f"only {receipt.accepted} of {len(batch)} events were accepted")
            sent += len(batch)
            yield Append(started, batch, receipt.position)
        sleep(max(0.0, started + _TICK_SECONDS - perf_counter()))


@contextmanager
def watching(service: Service) -> Iterator[Sightings]:
    """A checkpoint moves in the transaction that writes the rows, so to see it is to see them."""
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
            event_type, key = route(line) or ("", "")
            lanes = [seen[one.name, lane_of(key, one.lanes)] for one in projectors if event_type in one.event_types]
            yield key, max(lane[bisect_left(lane, (position,))][1] for lane in lanes) - append.started
