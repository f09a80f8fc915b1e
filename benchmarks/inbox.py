"""The inbox: from an app's commit to visible, and the rate from eight writers."""

import json
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from itertools import islice
from multiprocessing import get_context
from random import Random
from time import perf_counter, sleep, time
from typing import Any

import psycopg2

from benchmarks.checking import verify
from benchmarks.figures import heading, line, percentiles, spread
from benchmarks.ground import Ground
from benchmarks.workloads import WIDE
from projections_client import record
from tasks.queries.waits import wait_for_projectors
from tasks.runtime.service import Service

WRITERS = 8
_REVIEW = {"event_type": "ItemRecalled", "item_id": "cat", "progress_id": "p", "recall_quality": 4}
_REVIEWS = "SELECT total_reviews FROM item_progress_view WHERE user_id = %s"


def run(ground: Ground, events: int, rounds: int) -> None:
    heading(f"the inbox: {WIDE.name}, {events:,} events a round, each with its id left out")
    with ground.running() as stack, closing(psycopg2.connect(url := stack.service.settings.database)) as slow:
        service, lines = stack.service, iter(WIDE.lines())
        line("commit to visible, one at a time", _latency(service, "first"))
        for size in (1, 10):
            rates = [_rate(service, lines, events, size) for _ in range(rounds)]
            line(f"{WRITERS} writers, {size} a transaction: committed", spread([one[0] for one in rates], "events/s"))
            line("the same, until all is visible", spread([one[1] for one in rates], "events/s"))
        record(slow, _REVIEW | {"user_id": "slow"})
        _write(url, list(islice(lines, events * 2)), 1000, 0)
        wait_for_projectors(service)
        line(f"latency with a commit held back {events * 2:,} events", _latency(service, "second"))
        slow.commit()
        wait_for_projectors(service)
        if service.database.value(_REVIEWS, ["slow"]) != 1:
            raise SystemExit("the event of the slow transaction did not arrive")
        verify(stack)


def _latency(service: Service, user: str, count: int = 200) -> str:
    seconds, chance = [], Random(1)
    with closing(psycopg2.connect(service.settings.database)) as app, app.cursor() as cursor:
        app.autocommit = True
        for number in range(count + 1):
            sleep(chance.uniform(0.02, 0.12))
            record(app, _REVIEW | {"user_id": user})
            committed = perf_counter()
            while cursor.execute(_REVIEWS, [user]) or cursor.fetchone() != (number + 1,):
                sleep(0.002)
            seconds.append(perf_counter() - committed)
    return percentiles(seconds[1:])


def _rate(service: Service, lines: Iterator[bytes], events: int, size: int) -> tuple[float, float]:
    parts, url = [list(islice(lines, events // WRITERS)) for _ in range(WRITERS)], service.settings.database
    with ProcessPoolExecutor(WRITERS, get_context("fork")) as pool:
        start = time() + 2
        for writer in [pool.submit(_write, url, part, size, start) for part in parts]:
            writer.result()
        committed = time() - start
    wait_for_projectors(service)
    return events / committed, events / (time() - start)


def _write(url: str, lines: list[bytes], size: int, start: float) -> None:
    events: list[dict[str, Any]] = [json.loads(one) | {"event_id": None} for one in lines]
    with closing(psycopg2.connect(url)) as app:
        sleep(max(start - time(), 0))
        for number, event in enumerate(events, 1):
            record(app, event)
            if number % size == 0:
                app.commit()
        app.commit()
