"""Append throughput with the projectors paused: how many events a second can pass the append lock."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.checking import check
from benchmarks.figures import heading, line, spread, timed
from benchmarks.ground import Ground, command
from benchmarks.parser import PARSER
from benchmarks.peers import floor
from benchmarks.workloads import DEEP, WIDE, Workload, write_lines
from models.events.keys import lane_of

_WRITERS = 2  # One process parses while the other holds the lock.


def run(ground: Ground, events: int, rounds: int) -> None:
    heading(f"appends alone: {_WRITERS} processes share the events by user")
    for workload, size, count in ((DEEP, 20_000, events), (WIDE, 20_000, events), (WIDE, 100, events // 2)):
        _, expected = floor.run(ground, workload.write(ground.folder, count))
        files = [_share(ground, workload, count, writer) for writer in range(_WRITERS)]
        rates = []
        for _ in range(rounds):
            with ground.running(batch_size=size) as stack, ThreadPoolExecutor(_WRITERS) as writers:
                names = [one.name for one in stack.service.registry.with_rows() if not one.inline]
                for name in names:
                    command(stack, "pause", name)
                ingest = partial(command, stack, "ingest")
                rates.append(count / timed(lambda ingest=ingest, files=files: list(writers.map(ingest, files))))
                for name in names:
                    command(stack, "resume", name)
                command(stack, "wait")
                check(stack.service, expected)
        line(f"{workload.name}, {count:,} events, {size:,} at a time", spread(rates, "events/s"))


def _share(ground: Ground, workload: Workload, events: int, writer: int) -> Path:
    own = (one for one in islice(workload.lines(), events) if lane_of(PARSER.route(one)[1], _WRITERS) == writer)
    return write_lines(ground.folder / f"writer-{writer}.jsonl", own)
