"""Giving out turns, one after another. A turn that is stuck in a request goes on in its thread while the others do."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from time import monotonic

PATIENCE_SECONDS = 3.0  # Longer than a turn takes when BigQuery answers.

Turn = Callable[[], int | None]  # Returns how many rows went in; None if it had nothing to do.


@dataclass
class Flushed:
    rows: int = 0
    more: bool = False


def go_round(turns: Sequence[Turn], seconds: float, longest: float) -> Flushed:
    """Until nothing is due or `seconds` have passed; while a turn is stuck, for up to `longest`."""
    started, rows, due = monotonic(), 0, list(turns)
    busy = dict.fromkeys(turns, True)
    out: dict[Turn, Future[int | None]] = {}
    with ThreadPoolExecutor(len(turns)) as pool:
        while due or out:
            for turn in due:
                out[turn] = pool.submit(turn)
                wait([out[turn]], PATIENCE_SECONDS)
            for turn in [turn for turn in out if out[turn].done()]:
                sent = out.pop(turn).result()
                rows, busy[turn] = rows + (sent or 0), sent is not None
            in_time = monotonic() - started < (longest if out else seconds)
            free = [turn for turn in turns if in_time and turn not in out]
            due = [turn for turn in free if busy[turn]]
            if out and not due:  # New rows come meanwhile, and no other flush of this worker can take them.
                wait(out.values(), PATIENCE_SECONDS, FIRST_COMPLETED)
                due = free
    return Flushed(rows, any(busy.values()))
