"""Latency from append to visible in every read model: in steady traffic, in a rebuild, and with one very busy user."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

from benchmarks import traffic
from benchmarks.checking import verify
from benchmarks.figures import heading, line, percentiles
from benchmarks.ground import Ground, command
from benchmarks.workloads import WIDE, Workload
from workers.local.stack.stack import Stack

RATE = 1000
_BUSY = Workload("busy", users=1, items=20_000)


def run(ground: Ground, events: int, seconds: float) -> None:
    heading(f"append to visible: {WIDE.name}, after {events:,} events, for {seconds:g} s each, with the API running")
    with ground.running(("flower",), metrics_port=0) as stack, ThreadPoolExecutor(1) as background:
        command(stack, "ingest", WIDE.write(ground.folder, events), "--wait")
        lines = islice(WIDE.lines(), events, None)
        lines = chain([next(lines)], lines)  # Skip the ingested lines now, before timing starts: it is slow.
        line(f"{RATE:,} events/s", _measure(stack, lines, RATE, lambda gone: gone > seconds))
        stack.service.database.run("UPDATE item_progress_view SET total_reviews = 1000 WHERE item_id = 'itm_0'")
        rebuild = background.submit(command, stack, "rebuild")
        line("while a rebuild mends every user", _measure(stack, lines, RATE, lambda _: rebuild.done()))
        rebuild.result()
        mixed = chain.from_iterable(zip(lines, _BUSY.reviews_only(), strict=False))
        for rate in (RATE, 5 * RATE):
            label = f"the others, if one user sends half of {rate:,}/s"
            line(label, _measure(stack, mixed, rate, lambda gone: gone > seconds))
        verify(stack)


def _measure(stack: Stack, lines: Iterator[bytes], rate: float, until: Callable[[float], bool]) -> str:
    with traffic.watching(stack.service) as seen:
        appends = list(traffic.steady(stack.service, lines, rate, until))
    delays = traffic.delays(stack.service, appends, seen)
    return percentiles([seconds for key, seconds in delays if not key.startswith(f"user:{_BUSY.name}")])
