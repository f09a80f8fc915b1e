"""The measurements, each of one running stack."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter, sleep

from benchmarks.figures import timed
from benchmarks.release.client import Client
from benchmarks.release.results import Results
from benchmarks.release.sides import Running

_CPU = "CPU per event"
_CORE = "CPU, share of a core"


@dataclass
class Cost:
    seconds: float = 0
    cpu: Counter[str] = field(default_factory=Counter)


@contextmanager
def _costing(stack: Running) -> Iterator[Cost]:
    cost, before, started = Cost(), stack.cpu_seconds(), perf_counter()
    yield cost
    cost.seconds = perf_counter() - started
    cost.cpu = stack.cpu_seconds()
    cost.cpu.subtract(before)


def ingest(stack: Running, file: Path) -> Cost:
    with _costing(stack) as cost:
        stack.command("ingest", file, "--wait")
    return cost


def add_ingest(results: Results, row: str, case: str, cost: Cost, events: int) -> None:
    """`case` tells several files of one row apart. A row with one file has its CPU by process."""
    prefix = f"{case}: " if case else ""
    results.add(row, f"{prefix}speed", "events/s", events / cost.seconds)
    results.add_cpu(row, prefix + _CPU, "µs", cost.cpu, 1e6 / events, by_process=not case)


def read_back(
    results: Results, row: str, stack: Running, client: Client, rate: float, until: Callable[[float], bool]
) -> None:
    """Single events written and read back, beside a load of `rate` requests a second, which may be 0."""
    before = client.events
    with _costing(stack) as cost:
        with client.load(rate) if rate else nullcontext([]) as achieved:
            delays = client.probe(until)
        client.wait()
    results.add_delays(row, delays)
    if rate:
        results.add(row, "the load achieved", "requests/s", achieved[0])
    results.add_cpu(row, _CPU, "µs", cost.cpu, 1e6 / (client.events - before), by_process=True)


def rebuild(results: Results, stack: Running, client: Client, rate: float) -> None:
    stack.sql("UPDATE item_progress_view SET total_reviews = 1000 WHERE item_id = 'itm_0'")
    with ThreadPoolExecutor(1) as background:
        rebuilding = background.submit(timed, lambda: stack.command("rebuild"))
        read_back(results, "rebuild", stack, client, rate, lambda _: rebuilding.done())
    results.add("rebuild", "the rebuild's time", "s", rebuilding.result())


def cpu(results: Results, stack: Running, client: Client, rate: float, seconds: float) -> None:
    before = client.events
    with _costing(stack) as cost:
        with client.load(rate) as achieved:
            sleep(seconds)
        client.wait()
    results.add("cpu", "the load achieved", "requests/s", achieved[0])
    results.add_cpu("cpu", _CPU, "µs", cost.cpu, 1e6 / (client.events - before), by_process=False)
    results.add_cpu("cpu", _CORE, "%", cost.cpu, 100 / cost.seconds, by_process=True)


def idle(results: Results, stack: Running, seconds: float) -> None:
    with _costing(stack) as cost:
        sleep(seconds)
    results.add_cpu("idle", _CORE, "%", cost.cpu, 100 / cost.seconds, by_process=True)
