"""Latency from append to visible in every read model: in steady traffic, and with one very busy user."""

from collections.abc import Iterator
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
    with ground.running(("flower",), metrics_port=0) as stack:
        command(stack, "ingest", WIDE.write(ground.folder, events), "--wait")
        lines = islice(WIDE.lines(), events, None)
        lines = chain([next(lines)], lines)  # Skip the ingested lines now, before timing starts: it is slow.
        line(f"{RATE:,} events/s", _measure(stack, lines, RATE, seconds))
        mixed = chain.from_iterable(zip(lines, _BUSY.reviews_only(), strict=False))
        for rate in (RATE, 5 * RATE):
            label = f"the others, if one user sends half of {rate:,}/s"
            line(label, _measure(stack, mixed, rate, seconds))
        verify(stack)


def _measure(stack: Stack, lines: Iterator[bytes], rate: float, seconds: float) -> str:
    with traffic.watching(stack.service) as seen:
        appends = list(traffic.steady(stack.service, lines, rate, lambda gone: gone > seconds))
    delays = traffic.delays(stack.service, appends, seen)
    return percentiles([delay for key, delay in delays if not key.startswith(f"user:{_BUSY.name}")])
