"""What the chain of `examples/categories.py` costs a bulk load, and how it takes a change of a popular item."""

from collections import defaultdict
from functools import partial
from itertools import count
from statistics import median
from time import perf_counter, sleep
from typing import Any

import msgspec

from benchmarks import usage
from benchmarks.figures import heading, line, percentiles, spread, timed
from benchmarks.ground import ROOT, Ground, command
from benchmarks.workloads import DEEP, WIDE, Workload, write_lines
from models.events.message import Message
from tasks.ingest import intake
from tasks.runtime.service import Service

_MODULES = [str(ROOT / "examples/categories.py")]
_RECALLS = "SELECT recalls FROM category_recalls WHERE user_id = %s"
_OWED = "SELECT EXISTS (SELECT FROM projection_engine.owed_rows WHERE input > 0)"
_numbers = count()


def run(ground: Ground, events: int, rounds: int) -> None:
    heading(f"derived tables: {events:,} events, {rounds} rounds")
    for workload in (DEEP, WIDE):
        _bulk_load(ground, workload, events, rounds)
    _popular_item(ground, events // 4, rounds)


def _bulk_load(ground: Ground, workload: Workload, events: int, rounds: int) -> None:
    file, seconds = workload.write(ground.folder, events), defaultdict[bool, list[float]](list)
    for with_chain in [False, True] * rounds:
        with ground.running(projector_modules=_MODULES * with_chain) as stack:
            seconds[with_chain].append(timed(partial(command, stack, "ingest", file, "--wait")))
            if with_chain:
                command(stack, "verify", "category_items", "category_badges")
    ratio = median(seconds[True]) / median(seconds[False])
    line(f"{workload.name}, without the chain", spread(seconds[False], "s", 1))
    line(f"{workload.name}, with it", f"{spread(seconds[True], 's', 1)}; {ratio:.2f} times as long")


def _event(event_type: str, **fields: Any) -> bytes:
    envelope = {"event_type": event_type, "event_id": f"e{next(_numbers):09}", "occurred_at": "2025-01-06T12:00:00Z"}
    return msgspec.json.encode(envelope | fields)


def _recall(user: str, item: str) -> bytes:
    return _event("ItemRecalled", user_id=user, item_id=item, progress_id=f"{user}_{item}", recall_quality=4)


def _popular_item(ground: Ground, learners: int, rounds: int) -> None:
    """Until the change has reached all its dependants, other users recall another item, one after the other."""
    file = write_lines(ground.folder / "popular.jsonl", (_recall(f"u{number}", "cat") for number in range(learners)))
    took, delays = [], list[float]()
    with ground.running(projector_modules=_MODULES) as stack:
        command(stack, "ingest", file, "--wait")
        with usage.largest_process() as largest:
            for category in map(str, range(rounds)):
                change = _event("VocabularyItemCreated", item_id="cat", title="cat", category=category)
                started = perf_counter()
                intake.append(stack.service, [Message(change)])
                while stack.service.database.value(_OWED):
                    delays.append(_until_visible(stack.service, f"other{len(delays)}"))
                command(stack, "wait")
                took.append(perf_counter() - started)
                moved = "SELECT count(*) FROM category_recalls WHERE category = %s"
                if stack.service.database.value(moved, [category]) != learners:
                    raise SystemExit("the change of category did not reach every learner")
        command(stack, "verify")
    line(f"a new category for {learners:,} learners", spread(took, "s", 1))
    line("others' recalls meanwhile, until in the rollup", f"{percentiles(delays)}, the slowest {max(delays):.2f} s")
    line("largest process, MB resident", f"{largest[0]:.0f}")


def _until_visible(service: Service, user: str) -> float:
    started = perf_counter()
    intake.append(service, [Message(_recall(user, "dog"))])
    while not service.database.value(_RECALLS, [user]):
        sleep(0.01)
    return perf_counter() - started
