"""Round robin over the tables. One that is stuck in a request stays in its thread, and the others carry on."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from time import monotonic

Turn = Callable[[], int | None]  # Returns the number of rows inserted, or None if none was due.


@dataclass
class Flushed:
    rows: int = 0
    more: bool = False


def go_round(turns: Sequence[Turn], seconds: float, longest: float, stuck_after: float) -> Flushed:
    """Until nothing is due or `seconds` have passed; while a turn is stuck, for up to `longest`."""
    started, rows, due = monotonic(), 0, list(turns)
    busy = dict.fromkeys(turns, True)
    out: dict[Turn, Future[int | None]] = {}
    with ThreadPoolExecutor(len(turns)) as pool:
        while due or out:
            for turn in due:
                out[turn] = pool.submit(turn)
                wait([out[turn]], stuck_after)
            for turn in [turn for turn in out if out[turn].done()]:
                sent = out.pop(turn).result()
                rows, busy[turn] = rows + (sent or 0), sent is not None
            in_time = monotonic() - started < (longest if out else seconds)
            free = [turn for turn in turns if in_time and turn not in out]
            due = [turn for turn in free if busy[turn]]
            if out and not due:  # Only this flush can send the rows that are queued while a table is stuck.
                wait(out.values(), stuck_after, FIRST_COMPLETED)
                due = free
    return Flushed(rows, any(busy.values()))
