"""The whole service under steady traffic through Pub/Sub: its memory, and the bloat of its tables, over time."""

from itertools import islice
from time import perf_counter, sleep

from benchmarks import usage
from benchmarks.checking import verify
from benchmarks.figures import heading, line
from benchmarks.ground import Ground
from benchmarks.parser import PARSER
from benchmarks.pubsub import bridged, journal_reaches
from benchmarks.workloads import Workload
from tasks.pubsub.client import PubSub
from tasks.pubsub.publishing import send
from workers.local.stack.stack import Stack

RATE = 1000
_TICK_SECONDS = 0.05
_SAMPLES = 10
# Users soon have all their items, so from then on any growth of that table is bloat.
_STEADY = Workload("soak", users=500, items=40, novelty=1)
_WATCHED = {
    "items": ("item_progress_view", "projection_engine.aggregates"),
    "totals": ("user_item_totals", "user_session_totals", "user_study_days"),
    "engine": tuple(f"projection_engine.{name}" for name in ("head", "checkpoints", "stale_users")),
}
_SIZE = "SELECT sum(pg_total_relation_size(name))::bigint FROM unnest(%s::regclass[]) name"


def run(ground: Ground, minutes: float) -> None:
    heading(f"soak: {RATE:,} events/s for {minutes:g} minutes; memory of bridge, workers, beat and API; table sizes")
    with bridged(ground) as (stack, pubsub):
        journal_reaches(stack.service, _publish(stack, pubsub, minutes * 60))
        verify(stack)


def _publish(stack: Stack, pubsub: PubSub, seconds: float) -> int:
    lines, began, sent = _STEADY.lines(), perf_counter(), 0
    for sample in range(1, _SAMPLES + 1):
        while (gone := perf_counter() - began) < seconds * sample / _SAMPLES:
            if some := list(islice(lines, min(int(gone * RATE) - sent, 1000))):
                send(
                    pubsub,
                    pubsub.topic,
                    [{"data": data, "attributes": {"event_type": PARSER.route(data)[0]}} for data in some],
                )
            sent += len(some)
            sleep(_TICK_SECONDS)
        line(f"{gone / 60:.0f} min, {sent:,} events", _sample(stack))
    return sent


def _sample(stack: Stack) -> str:
    pids = [child.pid for child in stack.children.values()]
    sizes = {name: stack.service.database.value(_SIZE, [list(tables)]) / usage.MB for name, tables in _WATCHED.items()}
    memory = f"{usage.shared_out_mb(pids):.0f} MB ({usage.resident_mb(pids):.0f} if shared pages count in each)"
    return f"{memory}; " + ", ".join(f"{name} {size:.1f} MB" for name, size in sizes.items())
