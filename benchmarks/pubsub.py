"""Through Pub/Sub, against a loop that only pulls and acks from the same server."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

from google.pubsub_v1 import PullResponse

from benchmarks import usage
from benchmarks.checking import Fingerprint, check
from benchmarks.figures import heading, line, spread
from benchmarks.ground import ROOT, Ground
from benchmarks.peers import floor
from benchmarks.workloads import Workload
from models.parsing import route
from tasks import entries
from tasks.pubsub.client import PubSub
from tasks.pubsub.publishing import MAX_REQUEST_MESSAGES, send
from tasks.service import Service
from tasks.waiting import wait_for_projectors
from workers.emulator import find_emulator, run_emulator
from workers.stack.child import Child
from workers.stack.stack import PROJECTIONS, WEB, Stack


def run(ground: Ground, workload: Workload, events: int, rounds: int) -> None:
    server = "Google's emulator" if find_emulator() else "the tests' double, since Google's emulator is not installed"
    heading(f"through Pub/Sub: {workload.name}, an unordered backlog of {events:,} events on {server}")
    file = workload.write(ground.folder, events)
    _, expected = floor.run(ground, file)
    with run_emulator() if find_emulator() else double() as host:
        _bare(ground, host, "warm-up", file, events)
        bare, ours, shares = [], [], []
        for number in range(rounds):
            bare.append(_bare(ground, host, f"bare-{number}", file, events))
            rate, share = _service(ground, host, f"service-{number}", file, events, expected)
            ours.append(rate)
            shares.append(share)
    line("a bare pull-and-ack loop", spread(bare, "events/s"))
    line("this service, to all read models", f"{spread(ours, 'events/s')}, {median(ours) / median(bare):.0%} of that")
    line("the server's share of the CPU meanwhile", spread([100 * share for share in shares], "%"))


@contextmanager
def double() -> Iterator[str]:
    with subprocess.Popen([sys.executable, "-m", "tests.doubles.pubsub"], stdout=subprocess.PIPE, cwd=ROOT) as server:
        try:
            yield server.stdout.readline().decode().split()[-1]
        finally:
            server.kill()


@contextmanager
def bridged(ground: Ground) -> Iterator[tuple[Stack, PubSub]]:
    """The whole service but Flower, with its bridge on the tests' double."""
    with double() as host:
        names = {"pubsub_project_id": "bridged", "pubsub_emulator_host": host}
        with PubSub(ground.settings(**names)) as pubsub:
            pubsub.publisher.create_topic(name=pubsub.topic)
            pubsub.subscriber.create_subscription(name=pubsub.subscriptions[0], topic=pubsub.topic)
            with ground.running(("flower",), metrics_port=0, **names) as stack:
                yield stack, pubsub


@contextmanager
def _backlog(ground: Ground, host: str, name: str, file: Path) -> Iterator[tuple[PubSub, dict[str, str]]]:
    """Unordered, because the emulator takes minutes to accept an ordered backlog."""
    names = {"pubsub_project_id": name, "pubsub_emulator_host": host}
    with PubSub(ground.settings(**names)) as pubsub, file.open("rb") as lines:
        pubsub.publisher.create_topic(name=pubsub.topic)
        pubsub.subscriber.create_subscription(name=pubsub.subscriptions[0], topic=pubsub.topic, ack_deadline_seconds=60)
        while some := list(islice(lines, MAX_REQUEST_MESSAGES)):
            send(pubsub, pubsub.topic, [{"data": data, "attributes": {"event_type": route(data)[0]}} for data in some])
        yield pubsub, names
        pubsub.subscriber.delete_subscription(subscription=pubsub.subscriptions[0])


def _bare(ground: Ground, host: str, name: str, file: Path, events: int) -> float:
    with _backlog(ground, host, name, file) as (pubsub, _):
        [path], left, started = pubsub.subscriptions, events, perf_counter()
        while left > 0:
            pulled = PullResponse.pb(pubsub.subscriber.pull(subscription=path, max_messages=1000)).received_messages
            if pulled:
                pubsub.subscriber.acknowledge(subscription=path, ack_ids=[each.ack_id for each in pulled])
            left -= len(pulled)
        return events / (perf_counter() - started)


def _service(
    ground: Ground, host: str, name: str, file: Path, events: int, expected: Fingerprint
) -> tuple[float, float]:
    """Timed from the bridge's first append, since the bare loop's start is not counted either."""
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
    return (events - first) / seconds, (after[0] - cpu[0]) / (after[1] - cpu[1])


def journal_reaches(service: Service, position: int, pause: float = 0.05) -> int:
    deadline = perf_counter() + 600
    while (head := entries.head(service.database)) < position:
        if perf_counter() > deadline:
            raise SystemExit(f"the journal stays at {head:,} of {position:,} events")
        sleep(pause)
    return head
