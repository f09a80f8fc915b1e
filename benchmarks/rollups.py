"""What a rollup costs its projector, and how fast its top groups are read."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from statistics import median
from time import sleep
from zlib import crc32

import msgspec

from benchmarks.figures import heading, line, spread, timed
from benchmarks.ground import ROOT, Ground, command
from benchmarks.workloads import WIDE, write_lines
from tasks.journal.entries import HEAD
from tasks.operations import control
from workers.local.stack.stack import Stack

_BEHIND = f"SELECT min(position) < {HEAD} FROM projection_engine.checkpoints WHERE projector = 'progress'"
_TOP = "SELECT * FROM item_difficulty ORDER BY misses DESC LIMIT 100"


def run(ground: Ground, events: int, rounds: int) -> None:
    """Only the rollup's own projector runs, on a backlog, so that nothing else dilutes the cost."""
    heading(f"rollups: {events:,} events, {rounds} rounds")
    for groups in (events // 4, 1):
        file = write_lines(ground.folder / "groups.jsonl", islice(_recalls(groups), events))
        rates: dict[bool, list[float]] = defaultdict(list)
        for with_rollup in [False, True] * rounds:
            with ground.running(projector_modules=[str(ROOT / "examples/difficulty.py")] * with_rollup) as stack:
                for name in ("progress", "stats", "sessions"):
                    command(stack, "pause", name)
                command(stack, "ingest", file)
                rates[with_rollup].append(events / timed(lambda stack=stack: _catch_up(stack)))
                command(stack, "verify", "progress")
                if with_rollup:
                    found = stack.service.database.value("SELECT count(*) FROM item_difficulty")
                    top = [timed(lambda stack=stack: stack.service.database.rows(_TOP)) * 1000 for _ in range(100)]
        line(f"without a rollup, {groups:,} items", spread(rates[False], "events/s"))
        share = median(rates[True]) / median(rates[False])
        line(f"with {found:,} groups", f"{spread(rates[True], 'events/s')}; {share:.0%} of that")
        line("its top 100", spread(top, "ms", 1))


def _catch_up(stack: Stack) -> None:
    control.resume(stack.service, "progress")
    while stack.service.database.value(_BEHIND):
        sleep(0.05)


def _recalls(groups: int) -> Iterator[bytes]:
    for event in WIDE.events():
        if event["event_type"] == "ItemRecalled":
            event |= {"item_id": f"itm_{crc32(event['event_id'].encode()) % groups}"}
            yield msgspec.json.encode({name: value for name, value in event.items() if "aggregate" not in name})
