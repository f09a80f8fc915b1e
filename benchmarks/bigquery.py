"""How fast one worker drains the BigQuery queue to the HTTP double, and what the sync costs projection.

Run it as `python -m benchmarks.bigquery`. The double runs in this process, on the same cores as the service.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from time import monotonic, sleep
from typing import Self

import click

from benchmarks.checking import verify
from benchmarks.figures import heading, line, spread, timed
from benchmarks.ground import Ground, command, ground
from benchmarks.workloads import DEEP
from tasks.bigquery import admin, operations
from tasks.bigquery.settings import BIGQUERY_QUEUE
from tasks.runtime.wakeups import Work
from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.bigquery_rows import differences
from workers.local.stack.stack import Stack

NEVER = 86_400
STALL_SECONDS = 120
SAMPLE_EVENTS = 5000
# With the default interval, a run could end before its first flush.
BUSY_INTERVAL = 1

# Real changes of all five tables, repeated, each with a stamp of its own.
_FILL = """
    WITH sample AS (DELETE FROM projection_engine.bq_sync_queue RETURNING *)
    INSERT INTO projection_engine.bq_sync_queue (table_name, record_id, operation, user_id, payload, stamp)
    SELECT table_name, record_id, operation, user_id, payload, %(first)s + row_number() OVER ()
    FROM generate_series(0, %(rows)s / (SELECT count(*) FROM sample)),
         (SELECT * FROM sample ORDER BY md5(id::text)) mixed
    LIMIT %(rows)s
"""


class Arrivals:
    """Replaces the double's lists of rows, which would not fit in memory. It keeps only stamps and times."""

    def __init__(self) -> None:
        self.stamps: set[int] = set()
        self.progress: list[tuple[float, int]] = []

    def __iadd__(self, rows: list[dict]) -> Self:
        self.stamps.update(row["change_stamp"] for row in rows)
        self.progress.append((monotonic(), len(self.stamps)))
        return self

    def rate(self, rows: int) -> float:
        """Rows per second, from the first request until `rows` rows have arrived."""
        started, before = self.progress[0]
        ended, count = next(point for point in self.progress[1:] if point[1] >= rows)
        return (count - before) / (ended - started)


@contextmanager
def _synced(on: Ground, interval: float) -> Iterator[tuple[Stack, BigQueryDouble]]:
    with BigQueryDouble() as double:
        sync = {"enabled": True, "project_id": "benchmark", "api_endpoint": double.url, "interval_seconds": interval}
        with on.running(**{f"bq_sync_{name}": value for name, value in sync.items()}) as stack:
            list(admin.set_up(stack.service))
            yield stack, double


def _wait_until_sent(stack: Stack) -> None:
    last, moved = None, monotonic()
    while (now := operations.status(stack.service)["queueStats"])["completed"] < sum(now.values()):
        last, moved = now, moved if now == last else monotonic()
        if monotonic() - moved > STALL_SECONDS:
            raise SystemExit(f"the queue is not draining: {now}")
        sleep(0.5)


def _drain(on: Ground, waiting: int) -> Arrivals:
    with _synced(on, NEVER) as (stack, double):
        arrivals = Arrivals()
        double.rows = defaultdict(lambda: arrivals)
        command(stack, "ingest", DEEP.write(on.folder, SAMPLE_EVENTS), "--wait")
        with stack.service.database.transaction(by_key=False) as tx:
            first = tx.value("SELECT projection_engine.bq_stamp()")
            tx.run(_FILL, {"first": first, "rows": waiting})
        stack.service.wake([Work("projections.bq_flush", BIGQUERY_QUEUE)])
        _wait_until_sent(stack)
    if arrivals.stamps != set(range(first + 1, first + waiting + 1)):
        raise SystemExit(f"{len(arrivals.stamps):,} of {waiting:,} rows arrived")
    return arrivals


def measure_drain(on: Ground, rows: int, waiting: int, rounds: int) -> None:
    heading(f"One worker drains the queue: the short one in each of {rounds} rounds, the long one once")
    line(f"{rows:,} waiting", spread([_drain(on, rows).rate(rows) for _ in range(rounds)], "rows/s"))
    long, first = _drain(on, waiting), min(rows, waiting)
    line(f"{waiting:,} waiting, the first {first:,}", spread([long.rate(first)], "rows/s"))
    line(f"{waiting:,} waiting, all of them", spread([long.rate(waiting)], "rows/s"))


def _ingest(stack: Stack, file: Path) -> float:
    return timed(lambda: command(stack, "ingest", file, "--wait"))


def _without_sync(on: Ground, file: Path) -> float:
    with on.running() as stack:
        seconds = _ingest(stack, file)
        verify(stack)
    return seconds


def _with_sync(on: Ground, file: Path, *, down: bool) -> float:
    with _synced(on, BUSY_INTERVAL) as (stack, double):
        if down:
            double.fail("unavailable")
        seconds = _ingest(stack, file)
        double.heal()
        operations.flush(stack.service)
        _wait_until_sent(stack)
        for export in stack.service.registry.exports.values():
            if wrong := differences(stack.service.database, export, double.latest(export.table, *export.key).values()):
                raise SystemExit(f"{len(wrong):,} rows of {export.table} differ, such as {wrong[0]}")
    return seconds


def measure_projection(on: Ground, events: int, rounds: int) -> None:
    heading(f"Projection of {events:,} events of {DEEP.users} users, {rounds} rounds")
    file, rates = DEEP.write(on.folder, events), defaultdict(list)
    for _ in range(rounds):
        rates["sync off"].append(events / _without_sync(on, file))
        rates["sync on, sending all the while"].append(events / _with_sync(on, file, down=False))
        rates["sync on, BigQuery down"].append(events / _with_sync(on, file, down=True))
    for name, found in rates.items():
        line(name, f"{spread(found, 'events/s')}, {median(found) / median(rates['sync off']):.0%}")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rows", type=click.IntRange(1000), default=50_000, help="Rows in the short queue.")
@click.option("--waiting", type=click.IntRange(1000), default=1_000_000, help="Rows in the long queue.")
@click.option("--events", type=click.IntRange(1000), default=80_000, help="Events that are projected.")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--only", type=click.Choice(["drain", "projection"]), help="Measure one of the two.")
def main(rows: int, waiting: int, events: int, rounds: int, only: str | None) -> None:
    print(f"{os.cpu_count()} cores. Figures are medians with their range; every run checks that all rows arrived.")
    with ground() as on:
        if only != "projection":
            measure_drain(on, rows, waiting, rounds)
        if only != "drain":
            measure_projection(on, events, rounds)


if __name__ == "__main__":
    main()
