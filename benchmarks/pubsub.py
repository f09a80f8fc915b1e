"""Throughput through Pub/Sub, against the same events from a file."""

import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

from benchmarks import usage
from benchmarks.checking import Fingerprint, check
from benchmarks.figures import heading, line, spread, timed
from benchmarks.ground import ROOT, Ground, command
from benchmarks.parser import PARSER
from benchmarks.peers import floor
from benchmarks.workloads import Workload
from tasks.journal import entries
from tasks.pubsub.admin import set_up
from tasks.pubsub.client import PubSub
from tasks.pubsub.publishing import MAX_REQUEST_MESSAGES, send
from tasks.queries.waits import wait_for_projectors
from tasks.runtime.service import Service
from workers.local.stack.child import Child
from workers.local.stack.stack import PROJECTIONS, WEB, Stack

_SERVERS = {"20 messages a pull, 50 ms a call": ("--most=20", "--latency=0.05"), "1,000 a pull, no delay": ()}


def run(ground: Ground, workload: Workload, events: int, rounds: int) -> None:
    heading(f"through Pub/Sub: {workload.name}, an ordered backlog of {events:,} events")
    file = workload.write(ground.folder, events)
    _, expected = floor.run(ground, file)
    from_file = [events / _from_file(ground, file) for _ in range(rounds)]
    line("from a file", spread(from_file, "events/s"))
    for label, options in _SERVERS.items():
        with double(*options) as host:
            rates, shares = zip(
                *(_service(ground, host, f"run-{n}", file, events, expected) for n in range(rounds)), strict=True
            )
        compared = f"{median(rates) / median(from_file):.0%} of that; the double took {median(shares):.0%} of the CPU"
        line(label, f"{spread(rates, 'events/s')}, {compared}" if all(rates) else "most fit one batch; raise --events")


def _from_file(ground: Ground, file: Path) -> float:
    with ground.running() as stack:
        return timed(lambda: command(stack, "ingest", file, "--wait"))


@contextmanager
def double(*options: str) -> Iterator[str]:
    with subprocess.Popen(
        [sys.executable, "-m", "tests.doubles.pubsub", *options], stdout=subprocess.PIPE, cwd=ROOT
    ) as server:
        try:
            yield server.stdout.readline().decode().split()[-1]
        finally:
            server.kill()


@contextmanager
def bridged(ground: Ground) -> Iterator[tuple[Stack, PubSub]]:
    """Run the whole service except Flower, with its bridge connected to the tests' Pub/Sub double."""
    with double() as host:
        names = {"pubsub_project_id": "bridged", "pubsub_emulator_host": host}
        with PubSub(ground.settings(**names)) as pubsub:
            pubsub.publisher.create_topic(name=pubsub.topic)
            pubsub.subscriber.create_subscription(name=pubsub.subscriptions[0], topic=pubsub.topic)
            with ground.running(("flower",), metrics_port=0, **names) as stack:
                yield stack, pubsub


@contextmanager
def _backlog(ground: Ground, host: str, name: str, file: Path) -> Iterator[tuple[PubSub, dict[str, str]]]:
    names, by_key = {"pubsub_project_id": name, "pubsub_emulator_host": host}, defaultdict(list)
    for data in file.read_bytes().splitlines():
        event_type, key = PARSER.route(data)
        by_key[key].append({"data": data, "attributes": {"event_type": event_type}, "ordering_key": key})
    with PubSub(ground.settings(**names)) as pubsub:
        set_up(pubsub)
        for own in by_key.values():
            for start in range(0, len(own), MAX_REQUEST_MESSAGES):
                send(pubsub, pubsub.topic, own[start : start + MAX_REQUEST_MESSAGES])
        yield pubsub, names
        pubsub.subscriber.delete_subscription(subscription=pubsub.subscriptions[0])


def _service(
    ground: Ground, host: str, name: str, file: Path, events: int, expected: Fingerprint
) -> tuple[float, float]:
    """Timed from the bridge's first append. The rate is 0 if that append leaves too few events to time."""
    with _backlog(ground, host, name, file) as (_, names), ground.running((*WEB, "bridge"), **names) as stack:
        bridge = Child("bridge", ground.folder / "bridge", (*PROJECTIONS, "bridge"), stack.environment)
        bridge.start()
        try:
            first = journal_reaches(stack.service, 1, 0.005)
            started, cpu = perf_counter(), usage.listener_and_all(int(host.rpartition(":")[2]))
            journal_reaches(stack.service, events)
            wait_for_projectors(stack.service)
            seconds, after = perf_counter() - started, usage.listener_and_all(int(host.rpartition(":")[2]))
        finally:
            bridge.stop()
        check(stack.service, expected)
    return (events - first) / seconds if first <= events / 2 else 0, (after[0] - cpu[0]) / (after[1] - cpu[1])


def journal_reaches(service: Service, position: int, pause: float = 0.05) -> int:
    deadline = perf_counter() + 600
    while (head := entries.head(service.database)) < position:
        if perf_counter() > deadline:
            raise SystemExit(f"the journal stays at {head:,} of {position:,} events")
        sleep(pause)
    return head
