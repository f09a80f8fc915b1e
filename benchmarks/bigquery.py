"""How fast one worker drains the BigQuery queue to the HTTP double, and what the sync costs projection.

Run it as `python -m benchmarks.bigquery`. The double runs in this process, on the same cores as the service.
"""

import os
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from time import monotonic, sleep

import click

from tasks.bigquery import admin, operations
from tasks.bigquery.flushing import TASK
from tasks.settings import Settings
from tasks.work import BIGQUERY_QUEUE, Work
from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.bigquery_rows import differences
from workers.stack.stack import PROJECTIONS, WEB, Stack

NEVER = 86_400
STALL_SECONDS = 120
# The interval between flushes, and whether BigQuery is down.
MODES = {"off": None, "on": (30, False), "on, BigQuery down": (1, True), "on, flushing every second": (1, False)}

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
    """Stands in for the double's lists of rows, which would not fit in memory: it keeps stamps and times."""

    def __init__(self) -> None:
        self.stamps: set[int] = set()
        self.progress: list[tuple[float, int]] = []

    def __iadd__(self, rows: list[dict]) -> "Arrivals":
        self.stamps.update(row["change_stamp"] for row in rows)
        self.progress.append((monotonic(), len(self.stamps)))
        return self

    def rate(self, rows: int) -> float:
        """From the first request until that many rows are in."""
        started, before = self.progress[0]
        ended, count = next(point for point in self.progress[1:] if point[1] >= rows)
        return (count - before) / (ended - started)


@contextmanager
def running(double: BigQueryDouble, interval: float | None) -> Iterator[Stack]:
    """A fresh local stack, whatever the environment says. Sync is on if there is an interval."""
    with tempfile.TemporaryDirectory() as folder:
        sync = {"project_id": "benchmark", "api_endpoint": double.url, "interval_seconds": interval, "enabled": True}
        given = {f"bq_sync_{name}": value for name, value in sync.items() if interval}
        with Stack(Settings.model_construct(projections_data_dir=Path(folder), **given), without=WEB) as stack:
            if interval:
                list(admin.set_up(stack.service))
            yield stack


def ingest(stack: Stack, file: Path) -> float:
    """Events per second, from the file to every projector's checkpoint."""
    started = monotonic()
    command = [*PROJECTIONS, "ingest", str(file), "--wait"]
    subprocess.run(command, env=stack.environment, check=True, stdout=subprocess.DEVNULL)
    return stack.service.database.value("SELECT position FROM projection_engine.head") / (monotonic() - started)


def wait_until_sent(stack: Stack) -> None:
    last, moved = None, monotonic()
    while (now := operations.status(stack.service)["queueStats"])["completed"] < sum(now.values()):
        last, moved = now, moved if now == last else monotonic()
        if monotonic() - moved > STALL_SECONDS:
            raise click.ClickException(f"the queue is not draining: {now}")
        sleep(0.5)


def drain(sample: Path, waiting: int, timed: int) -> tuple[float, float]:
    """Rows per second for the first `timed` rows, and for all."""
    with BigQueryDouble() as double, running(double, NEVER) as stack:
        arrivals = Arrivals()
        double.rows = defaultdict(lambda: arrivals)
        ingest(stack, sample)
        with stack.service.database.transaction(by_key=False) as tx:
            first = tx.value("SELECT projection_engine.bq_stamp()")
            tx.run(_FILL, {"first": first, "rows": waiting})
        stack.service.wake([Work(TASK, BIGQUERY_QUEUE)])
        wait_until_sent(stack)
    if arrivals.stamps != set(range(first + 1, first + waiting + 1)):
        raise click.ClickException(f"{len(arrivals.stamps):,} of {waiting:,} rows arrived")
    return arrivals.rate(timed), arrivals.rate(waiting)


def project(file: Path, mode: tuple[float, bool] | None) -> float:
    interval, down = mode or (None, False)
    with BigQueryDouble() as double, running(double, interval) as stack:
        if down:
            double.fail("unavailable")
        rate = ingest(stack, file)
        if mode:
            double.heal()
            operations.flush(stack.service)
            wait_until_sent(stack)
            for export in stack.service.registry.exports.values():
                latest = double.latest(export.table, *export.key).values()
                if wrong := differences(stack.service.database, export, latest):
                    raise click.ClickException(f"{len(wrong):,} rows of {export.table} differ, such as {wrong[0]}")
    return rate


def simulated(path: Path, users: int, days: int) -> Path:
    with path.open("wb") as file:
        subprocess.run([*PROJECTIONS, "simulate", "--users", str(users), "--days", str(days)], stdout=file, check=True)
    return path


def spread(rates: list[float] | tuple[float, ...]) -> str:
    return f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rows", type=click.IntRange(1000), default=100_000, help="Rows in the short queue.")
@click.option("--waiting", type=click.IntRange(1000), default=1_000_000, help="Rows in the long queue.")
@click.option("--users", type=click.IntRange(1), default=500, help="Learners whose events are projected.")
@click.option("--days", type=click.IntRange(1), default=14, help="Days that each of them studies.")
@click.option("--runs", type=click.IntRange(1), default=3)
@click.option("--only", type=click.Choice(["drain", "projection"]), help="Measure one of the two.")
def main(rows: int, waiting: int, users: int, days: int, runs: int, only: str | None) -> None:
    os.environ["NO_GCE_CHECK"] = "true"
    click.echo(f"Median (range) of {runs} runs on {os.cpu_count()} cores. Each run checks that every row arrived.")
    with tempfile.TemporaryDirectory() as folder:
        if only != "projection":
            sample = simulated(Path(folder) / "sample.jsonl", 20, 10)
            for size in (rows, waiting):
                first, whole = zip(*(drain(sample, size, min(rows, size)) for _ in range(runs)), strict=True)
                click.echo(f"drain, {size:,} waiting: {spread(first)} rows/s at first, {spread(whole)} over all")
        if only != "drain":
            file = simulated(Path(folder) / "events.jsonl", users, days)
            rounds = [[project(file, mode) for mode in MODES.values()] for _ in range(runs)]
            rates = dict(zip(MODES, zip(*rounds, strict=True), strict=True))
            for name, found in rates.items():
                share = median(found) / median(rates["off"])
                click.echo(f"projection, sync {name}: {spread(found)} events/s, {share:.0%}")


if __name__ == "__main__":
    main()
