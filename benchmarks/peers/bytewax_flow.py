"""Bytewax with its state in memory, no journal and no recovery. It runs our folds, and writes each batch's rows.

To do its best, each core has a process that keeps half of the keys. Each reads the whole file and drops the other's
lines before parsing them, so no event is pickled for an exchange. A thread writes one batch while the next is folded.
"""

import gc
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import or_
from pathlib import Path
from zlib import crc32

import msgspec
from bytewax import operators
from bytewax.connectors.files import FileSource
from bytewax.dataflow import Dataflow
from bytewax.outputs import DynamicSink, StatelessSinkPartition
from bytewax.testing import run_main

from benchmarks.peers.one_event import PROJECTORS
from models.events.calendar import Calendar
from models.events.message import Entry
from models.projection.changes import Change
from models.projection.driver import Driver
from tasks.db import rows
from tasks.db.database import Database
from tasks.db.timing import DatabaseTiming

BATCH = 40_000  # Lines, of which each process keeps its share.
_USER = re.compile(r'"user_id":"([^"]*)"')
_NOWHERE = Entry(0, "", "", "")


class Folds:
    def __init__(self, share: int, shares: int) -> None:
        self._share, self._shares = share, shares
        self._drivers = {projector: Driver(projector, Calendar()) for projector in PROJECTORS.values()}
        kinds = {kind for projector in self._drivers for kind in projector.folds}
        tagged = {
            msgspec.defstruct(kind.__name__, [], bases=(kind,), tag=kind.__name__, tag_field="event_type"): kind
            for kind in kinds
        }
        self._decode = msgspec.json.Decoder(reduce(or_, tagged)).decode
        for driver in self._drivers.values():
            driver._folds |= {twin: driver._folds.get(kind, []) for twin, kind in tagged.items()}

    def __call__(self, lines: list[str]) -> list[list[Change]]:
        users = (found[1].encode() if (found := _USER.search(line)) else b"" for line in lines)
        own = (line for line, user in zip(lines, users, strict=True) if crc32(user) % self._shares == self._share)
        events, changes = [(_NOWHERE, self._decode(line)) for line in own], []
        for driver in self._drivers.values():
            driver.apply(events)
            changes += driver.changes()
            for table in driver.rows.values():
                table.stored.update(table)
                table.clear()
        return [changes]


class Tables(DynamicSink, StatelessSinkPartition):
    def __init__(self, url: str) -> None:
        self._database, self._thread, self._writing = (
            Database(url, 1, 60, DatabaseTiming()),
            ThreadPoolExecutor(1),
            None,
        )

    def build(self, *_: object) -> "Tables":
        return self

    def write_batch(self, batches: list[list[Change]]) -> None:
        for changes in batches:
            self.close()
            self._writing = self._thread.submit(self._write, changes)

    def _write(self, changes: list[Change]) -> None:
        with self._database.transaction() as tx:
            rows.write(tx, changes, 2**30)

    def close(self) -> None:
        if self._writing:
            self._writing.result()


def run(url: str, file: Path) -> None:
    shares = os.cpu_count() or 1
    command, environment = [sys.executable, "-m", __name__, str(file), str(shares)], os.environ | {"DATABASE_URL": url}
    processes = [subprocess.Popen([*command, str(share)], env=environment) for share in range(shares)]
    if {process.wait() for process in processes} != {0}:
        raise SystemExit("Bytewax failed")


if __name__ == "__main__":
    gc.disable()
    flow, tables = Dataflow("read_models"), Tables(os.environ["DATABASE_URL"])
    read = operators.input("lines", flow, FileSource(Path(sys.argv[1]), batch_size=BATCH))
    operators.output("write", operators.flat_map_batch("fold", read, Folds(int(sys.argv[3]), int(sys.argv[2]))), tables)
    run_main(flow)
    tables.close()
