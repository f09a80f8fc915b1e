"""The room that archived events take, what archiving costs appends, and reading the archive."""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from time import perf_counter

from benchmarks import traffic
from benchmarks.checking import verify
from benchmarks.figures import heading, line, percentiles, timed
from benchmarks.ground import Ground, command
from benchmarks.workloads import DEEP, WIDE, Workload
from tasks.journal import compaction

_RATE = 200


def run(ground: Ground, events: int) -> None:
    for workload in (DEEP, WIDE):
        heading(f"the archive: {workload.name}, {events:,} events")
        _measure(ground, workload, events)


def _measure(ground: Ground, workload: Workload, events: int) -> None:
    with ground.running() as stack, ThreadPoolExecutor(1) as background:
        command(stack, "ingest", workload.write(ground.folder, events), "--wait")
        before, lines = compaction.size(stack.service.database), islice(workload.lines(), events, None)
        lines = chain([next(lines)], lines)
        archiving = background.submit(timed, lambda: command(stack, "archive", "--days", 0))
        waits = [
            perf_counter() - one.started
            for one in traffic.steady(stack.service, lines, _RATE, lambda _: archiving.done())
        ]
        line(f"archiving, under {_RATE} events/s", f"{events / archiving.result():,.0f} events/s")
        line("an append meanwhile", f"{percentiles(waits)}; the longest {max(waits) * 1000:.0f} ms")
        line(
            "bytes an event, before and after",
            f"{before / events:.0f}, {compaction.size(stack.service.database) / events:.0f}",
        )
        line("verify", f"{events / timed(lambda: verify(stack)):,.0f} events/s")
