"""Throughput from a file to all read models, against the alternatives; then rebuild and verify on those tables."""

import os
from collections import defaultdict
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import median

from benchmarks import usage
from benchmarks.checking import Fingerprint, check
from benchmarks.figures import heading, line, spread, timed
from benchmarks.ground import Ground, command
from benchmarks.peers import eventsourcing_runner, floor, task_per_event
from benchmarks.workloads import DEEP, WIDE, Workload, write_lines

SERVICE, FLOOR = "this service, from a file", "the floor: COPY and set-based SQL"
BYTEWAX = "Bytewax, in memory"
PEERS = {"Celery, a task per event and projector": task_per_event, "eventsourcing": eventsourcing_runner}
_SIZE = "SELECT pg_database_size(current_database())"
_EMPTY_TABLES = "TRUNCATE item_progress_view, user_item_totals, learning_session_view, user_session_totals,"
_EMPTY_TABLES += " learning_stats_daily, user_study_days, item_mapping"

Figures = dict[str, list[float]]


def run(ground: Ground, events: int, rounds: int) -> None:
    for workload in (DEEP, WIDE):
        _compare(ground, workload, events, rounds)


def _compare(ground: Ground, workload: Workload, events: int, rounds: int) -> None:
    """The alternatives are too slow for the whole file, so they are timed on its last 1%, with the rest preloaded."""
    file, few = workload.write(ground.folder, events), events // 100
    with file.open("rb") as lines:
        ground.preload(write_lines(ground.folder / "most.jsonl", islice(map(bytes.rstrip, lines), events - few)))
        last = write_lines(ground.folder / "last.jsonl", map(bytes.rstrip, lines))
    heading(f"{workload.name}: {events:,} events of {workload.users:,} users, {rounds} rounds")
    seconds: Figures = defaultdict(list)
    costs: Figures = defaultdict(list)
    for _ in range(rounds):
        took, expected = floor.run(ground, file)
        seconds[FLOOR].append(took)
        _service(ground, file, expected, seconds, costs)
        if find_spec("bytewax"):  # It has no build for the latest versions of Python.
            seconds[BYTEWAX].append(_bytewax(ground, file, expected))
        for name, peer in PEERS.items():
            seconds[name].append(peer.run(ground, last, expected) * events / few)
    for name, taken in seconds.items():
        ratio = median(taken) / median(seconds[SERVICE])
        compared = f"; the service runs at {ratio:.2f} times that" if name in (FLOOR, BYTEWAX, *PEERS) else ""
        compared += f"; timed on the last {few:,}" if name in PEERS else ""
        line(name, spread([events / one for one in taken], "events/s") + compared)
    for name, values in costs.items():
        per_million = name.startswith(("CPU", "disk"))
        line(name, spread([value * (1e6 / events if per_million else 1) for value in values], "", 1))


def _bytewax(ground: Ground, file: Path, expected: Fingerprint) -> float:
    from benchmarks.peers import bytewax_flow

    with ground.empty() as service:
        took = timed(lambda: bytewax_flow.run(service.settings.database, file))
        check(service, expected)
    return took


def _service(ground: Ground, file: Path, expected: Fingerprint, seconds: Figures, costs: Figures) -> None:
    with ground.running() as stack, usage.largest_process() as largest:
        database = stack.service.database
        pids = {"workers": stack.children["worker"].pid, "PostgreSQL": ground.postgres.pid, "Redis": ground.redis.pid}
        cpu, ingest, size = usage.cpu_seconds(pids), sum(os.times()[2:4]), database.value(_SIZE)
        seconds[SERVICE].append(timed(lambda: command(stack, "ingest", file, "--wait")))
        for name, used in {"ingest": sum(os.times()[2:4]) - ingest, **usage.cpu_seconds(pids) - cpu}.items():
            costs[f"CPU, µs per event: {name}"].append(used)
        costs["disk, MB per million events"].append((database.value(_SIZE) - size) / usage.MB)
        check(stack.service, expected)
        seconds["verify"].append(timed(lambda: command(stack, "verify")))
        seconds["rebuild, every row right"].append(timed(lambda: command(stack, "rebuild")))
        check(stack.service, expected)
        database.run(_EMPTY_TABLES)
        seconds["rebuild, every row missing"].append(timed(lambda: command(stack, "rebuild")))
        check(stack.service, expected)
    costs["largest process, MB resident"].append(largest[0])
