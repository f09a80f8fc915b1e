"""How much a large cache slows projection, and how soon a changed user's cache keys are deleted."""

from itertools import islice
from statistics import median
from time import perf_counter, sleep

from redis import Redis

from benchmarks import traffic
from benchmarks.checking import check, verify
from benchmarks.figures import heading, line, spread, timed
from benchmarks.ground import Ground, command
from benchmarks.peers import floor
from benchmarks.workloads import WIDE, Workload
from models.events.message import Message
from tasks.ingest import intake
from workers.local.stack.stack import Stack

_FILL = (
    "for n = ARGV[1], ARGV[2] do redis.call('SET', (n % 2 == 0 and 'due_items:other_' or 'other:') .. n .. ':x', 1) end"
)
_AT_A_TIME = 50_000
_PROBES = 8
_GIVE_UP_SECONDS = 60


def run(ground: Ground, keys: int, events: int, rounds: int) -> None:
    heading(f"cache invalidation: {WIDE.name}, {events:,} events")
    file = WIDE.write(ground.folder, events)
    _, expected = floor.run(ground, file)
    rates: dict[int, list[float]] = {0: [], keys: []}
    for number in range(rounds):
        for size, found in rates.items():
            with ground.running() as stack:
                _fill(stack.service.cache, size)
                found.append(events / timed(lambda stack=stack: command(stack, "ingest", file, "--wait")))
                check(stack.service, expected)
                if size and number == rounds - 1:
                    exact, pattern = _probe(stack, size)
                    verify(stack)
    line("an empty cache", spread(rates[0], "events/s"))
    line(f"{keys:,} unrelated keys", f"{spread(rates[keys], 'events/s')}, {median(rates[keys]) / median(rates[0]):.0%}")
    line("an exact key goes, at 1,000 events/s", spread(exact, "s", 2))
    line("a pattern key goes", spread(pattern, "s", 2))


def _fill(cache: Redis, keys: int) -> None:
    for first in range(0, keys, _AT_A_TIME):
        cache.eval(_FILL, 0, first, min(first + _AT_A_TIME, keys) - 1)


def _probe(stack: Stack, unrelated: int) -> tuple[list[float], list[float]]:
    """Time the invalidations. Other users' events flow too, so a probe can just miss a SCAN and wait for the next."""
    service, background, waits = stack.service, Workload("background", users=1000).reviews_only(), ([], [])
    for line_of_probe in islice(Workload("probe", users=1).reviews_only(), 1, 3 * _PROBES, 3):
        left = dict(zip(("user_progress:probe_0", "due_items:probe_0:today"), waits, strict=True))
        service.cache.mset(dict.fromkeys(left, 1))
        started = perf_counter()
        intake.append(service, [Message(line_of_probe)])
        for _ in traffic.steady(service, background, 1000, lambda gone, left=left: not left or gone > _GIVE_UP_SECONDS):
            for key in [key for key in left if not service.cache.exists(key)]:
                left.pop(key).append(perf_counter() - started)
        if left:
            raise SystemExit(f"{', '.join(left)} stayed for {_GIVE_UP_SECONDS} s")
        sleep(0.3)
    if (kept := sum(1 for _ in service.cache.scan_iter("*other*", 10_000))) < unrelated:
        raise SystemExit(f"only {kept:,} of {unrelated:,} unrelated keys are left")
    return waits
