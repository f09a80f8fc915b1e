"""The row `long`: the same files on a short journal and on a long one.

Ingesting millions of events takes many minutes. So the long journal is a copy of the short one, lengthened with SQL by
events of the same sizes and ordering keys, with random ids, and of a type that no projector folds. They go through the
side's own indexes, which so grow as they do in use. The read models stay those of the short journal.
"""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from benchmarks.release import measures
from benchmarks.release.results import Results
from benchmarks.release.sides import Side, counted
from benchmarks.workloads import DEEP, write_lines

_LENGTHEN = """
    WITH added AS (
        INSERT INTO projection_engine.journal (position, received_at, slot, event_id, event_type, ordering_key, data)
        SELECT position + %(after)s, now(), slot, gen_random_uuid()::text, 'Filler', ordering_key, data
        FROM projection_engine.journal WHERE position <= %(events)s ORDER BY position
    )
    UPDATE projection_engine.head SET position = %(after)s + %(events)s
"""


class LongJournal:
    """Each round's file stays in both journals, so both grow by `events` a round."""

    def __init__(self, sides: Sequence[Side], stored: int, events: int, folder: Path) -> None:
        self._sizes, self._events, self._folder = (stored // 10, stored), events, folder
        self._lines, self._written = DEEP.lines(), -1
        self._file = write_lines(folder / "next.jsonl", islice(self._lines, stored // 10))
        self._sent = counted(self._file.read_bytes())
        with ThreadPoolExecutor() as threads:  # Nothing is measured yet, so the sides can run together.
            list(threads.map(self._preload, sides))

    def run(self, side: Side, results: Results, number: int) -> None:
        if number > self._written:
            self._written = number
            self._sent += counted(write_lines(self._file, islice(self._lines, self._events)).read_bytes())
        costs = []
        for stored in self._sizes:
            with side.up(self._data(side, stored)) as stack:
                costs.append(measures.ingest(stack, self._file))
                stack.check(self._sent)
            measures.add_ingest(results, "long", f"on {stored:,}", costs[-1], self._events)
        results.add("long", "speed, long against short", "%", 100 * costs[0].seconds / costs[1].seconds)

    def _preload(self, side: Side) -> None:
        short, long = self._sizes
        with side.up(self._data(side, short)) as stack:
            stack.command("ingest", self._file, "--wait")
            stack.sql("VACUUM ANALYZE")
        shutil.copytree(self._data(side, short), self._data(side, long))
        with side.up(self._data(side, long)) as stack:
            for after in range(short, long, short):
                stack.sql(_LENGTHEN, after=after, events=min(short, long - after))
            stack.sql("VACUUM ANALYZE")
            stack.command("wait")

    def _data(self, side: Side, stored: int) -> Path:
        return self._folder / f"{side.name}-{stored}"
