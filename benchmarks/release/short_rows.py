"""One round of every row but `long`. Starting a stack is slow, so the rows share one, and `projectors` adds another."""

import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path

from benchmarks.release import measures
from benchmarks.release.client import Client
from benchmarks.release.results import Results
from benchmarks.release.sides import Running, Side, counted
from benchmarks.workloads import DEEP, WIDE, write_lines

BUSY_RATE, CPU_RATE = 100, 20  # Requests a second.
_OVER_HTTP = {"single", "cpu", "busy", "rebuild"}


@dataclass(frozen=True)
class Sizes:
    events: int
    seconds: float
    rebuild_rate: float
    idle_seconds: float
    idle_rounds: int


class ShortRows:
    def __init__(self, rows: Collection[str], sizes: Sizes, folder: Path) -> None:
        self._rows, self._sizes, self._folder = set(rows), sizes, folder
        self._later = WIDE.lines()  # The load over HTTP goes on where the file ends.
        self._files = {"wide": write_lines(folder / "wide.jsonl", islice(self._later, sizes.events))}
        if self._rows & {"deep", "projectors"}:
            self._files["deep"] = DEEP.write(folder, sizes.events)
        self._counts = {name: counted(file.read_bytes()) for name, file in self._files.items()}

    def run(self, side: Side, results: Results, number: int) -> None:
        if not (rows := self._rows - ({"idle"} if number >= self._sizes.idle_rounds else set())):
            return
        folder, costs, sent = self._folder / "stack", {}, Counter[str]()
        with side.up(folder) as stack:
            if rows != {"deep"}:
                costs["wide"] = self._ingest(stack, "wide", sent)
                stack.sql("VACUUM ANALYZE")  # Otherwise autovacuum would do it during one of the next rows.
            if "idle" in rows:
                stack.settle()
                measures.idle(results, stack, self._sizes.idle_seconds)
            if rows & _OVER_HTTP:
                sent += self._over_http(stack, results)
            if "deep" in self._files:
                costs["deep"] = self._ingest(stack, "deep", sent)
            stack.check(sent)
        shutil.rmtree(folder)
        for name, cost in costs.items():
            measures.add_ingest(results, name, "", cost, self._sizes.events)
        if "projectors" in rows:
            self._with_added_projectors(side, results, costs)

    def _over_http(self, stack: Running, results: Results) -> Counter[str]:
        seconds = self._sizes.seconds
        with closing(Client(stack, self._later_lines())) as client:
            with client.load(CPU_RATE):  # Warms up each process's connections and caches.
                client.probe(lambda gone: gone >= 1)
            client.wait()
            if "single" in self._rows:
                measures.read_back(results, "single", stack, client, 0, lambda gone: gone >= seconds)
            if "cpu" in self._rows:
                measures.cpu(results, stack, client, CPU_RATE, seconds)
            if "busy" in self._rows:
                measures.read_back(results, "busy", stack, client, BUSY_RATE, lambda gone: gone >= seconds)
            if "rebuild" in self._rows:
                measures.rebuild(results, stack, client, self._sizes.rebuild_rate)
        return client.sent

    def _with_added_projectors(self, side: Side, results: Results, without: dict[str, measures.Cost]) -> None:
        folder, sent = self._folder / "stack", Counter[str]()
        with side.up(folder, added_projectors=True) as stack:
            for name in self._files:
                cost = self._ingest(stack, name, sent)
                measures.add_ingest(results, "projectors", name, cost, self._sizes.events)
                ratio = cost.cpu.total() / without[name].cpu.total()
                results.add("projectors", f"{name}: CPU against 3 projectors", "times", ratio)
                stack.sql("VACUUM ANALYZE")
            stack.check(sent)
        shutil.rmtree(folder)

    def _ingest(self, stack: Running, name: str, sent: Counter[str]) -> measures.Cost:
        sent.update(self._counts[name])
        return measures.ingest(stack, self._files[name])

    def _later_lines(self) -> Iterator[bytes]:
        """The same lines for every side and round."""
        self._later, lines = tee(self._later)
        return lines
