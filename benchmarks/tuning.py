"""Throughput from a file to all read models, with other batch sizes and numbers of lanes."""

from collections import defaultdict
from functools import partial

from benchmarks import usage
from benchmarks.checking import check
from benchmarks.figures import heading, line, spread, timed
from benchmarks.ground import Ground, command
from benchmarks.peers import floor
from benchmarks.workloads import DEEP, WIDE

_TRIED = ((2000, 2), (10_000, 2), (20_000, 2), (20_000, 1), (20_000, 4))


def run(ground: Ground, events: int, rounds: int) -> None:
    for workload in (DEEP, WIDE):
        heading(f"batch sizes and lanes: {workload.name}, {events:,} events")
        _, expected = floor.run(ground, file := workload.write(ground.folder, events))
        rates, memory = defaultdict(list), defaultdict(list)
        for size, lanes in _TRIED * rounds:
            with ground.running(batch_size=size) as stack, usage.largest_process() as largest:
                for projector in stack.service.registry.with_rows():
                    if not projector.inline:
                        command(stack, "lanes", projector.name, lanes)
                rates[size, lanes].append(events / timed(partial(command, stack, "ingest", file, "--wait")))
                check(stack.service, expected)
            memory[size, lanes] += largest
        for size, lanes in _TRIED:
            figures = f"{spread(rates[size, lanes], 'events/s')}; largest process {max(memory[size, lanes]):.0f} MB"
            line(f"BATCH_SIZE={size}, lanes={lanes}", figures)
