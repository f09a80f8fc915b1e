"""The same events on small tables and on large ones: a long journal, and one user with very many items."""

from collections.abc import Iterator
from itertools import islice
from statistics import median

from benchmarks import usage
from benchmarks.checking import verify
from benchmarks.figures import heading, line, spread, timed
from benchmarks.ground import Ground, command
from benchmarks.workloads import DEEP, Workload, write_lines
from workers.local.stack.stack import Stack

_ITEMS = 50_000


def run(ground: Ground, stored: int, events: int, rounds: int) -> None:
    heading(f"a long journal: {DEEP.name}, {events:,} events at a time")
    _compare(ground, DEEP, stored, events, rounds, f"{stored:,} events stored")
    heading(f"one user: {events // 4:,} events at a time")
    rates = []
    for items in (_ITEMS // 10, _ITEMS):
        with ground.running() as stack:
            lines = Workload("one", users=1, items=items, novelty=1).lines()
            _ingest(ground, stack, lines, 4 * _ITEMS)
            found = stack.service.database.value("SELECT items FROM user_item_totals")
            rates.append(_report(f"{found:,} items", ground, stack, lines, events // 4, rounds))
            verify(stack)
    line("large against small", f"{rates[1] / rates[0]:.0%}")


def _compare(ground: Ground, workload: Workload, stored: int, events: int, rounds: int, label: str) -> None:
    """The small case is timed after a tenth of the large case's events, when users have most of their items."""
    with ground.running() as stack:
        lines = workload.lines()
        _ingest(ground, stack, lines, stored // 10)
        small = _report(f"{stored // 10:,} events stored", ground, stack, lines, events, rounds)
        _refolds(stack)
        _ingest(ground, stack, lines, stored - stored // 10 - events * rounds)
        large = _report(label, ground, stack, lines, events, rounds)
        _refolds(stack)
        command(stack, "archive", "--days", 0)
        archived = _report("the same, archived", ground, stack, lines, events, rounds)
        verify(stack)
    line("large against small", f"{large / small:.0%}; archived, {archived / small:.0%}")


def _ingest(ground: Ground, stack: Stack, lines: Iterator[bytes], events: int) -> float:
    file = write_lines(ground.folder / "next.jsonl", islice(lines, max(events, 1)))
    return events / timed(lambda: command(stack, "ingest", file, "--wait"))


def _report(label: str, ground: Ground, stack: Stack, lines: Iterator[bytes], events: int, rounds: int) -> float:
    with usage.largest_process() as largest:
        rates = [_ingest(ground, stack, lines, events) for _ in range(rounds)]
    line(label, f"{spread(rates, 'events/s')}; largest process {largest[0]:.0f} MB")
    return median(rates)


def _refolds(stack: Stack) -> None:
    events = stack.service.database.value("SELECT position FROM projection_engine.head")
    for name in ("verify", "rebuild"):
        with usage.largest_process() as largest:
            seconds = timed(lambda name=name: command(stack, name))
        line(f"  {name} of {events:,}", f"{events / seconds:,.0f} events/s; largest process {largest[0]:.0f} MB")
    verify(stack)
