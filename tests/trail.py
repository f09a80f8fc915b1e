"""A projector for tests. It lists each user's recalls in the order applied, so a loss, repeat or swap shows.

An event fails in the way that the file named after it in the faults folder says.
"""

import ctypes
import itertools
import os
import signal
import time
import uuid
from datetime import datetime, tzinfo
from pathlib import Path

from models import ItemRecalled, Projector, Refused, RetryPolicy, Row


class Trail(Row):
    table = "trail"

    user_id: str
    event_ids: list[str] = []
    mark: str = ""


def declare(faults, mark, **options):
    trail = Projector("trail", **{"retry": RetryPolicy(2, 0.01, 0.02)} | options)

    @trail.on
    def recalled(event: ItemRecalled, row: Trail) -> None:
        row.event_ids.append(event.event_id)
        row.mark = mark
        for fault in (Path(faults, event.event_id), Path(faults, f"every-{mark}")):
            if fault.exists():
                FAULTS[fault.read_text()](row)

    return trail


def _raise(error):
    raise error


class _Deadly(tzinfo):
    """Like a row too large for memory, it ends the process after the fold, when the engine encodes the row."""

    def utcoffset(self, _time):
        os.kill(os.getpid(), signal.SIGKILL)


FAULTS = {
    "raise": lambda row: _raise(ValueError("no such luck")),
    "exit": lambda row: _raise(SystemExit(3)),
    "refuse": lambda row: _raise(Refused("not today")),
    "kill": lambda row: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda row: time.sleep(600),
    "hang in C": lambda row: (
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM]),
        ctypes.PyDLL(None).sleep(600),
    ),
    "loop": lambda row: all(True for _ in itertools.count()),
    "large": lambda row: row.event_ids.append("x" * 100_000),
    "kill while writing": lambda row: row.event_ids.append(datetime(2025, 1, 1, tzinfo=_Deadly())),
    "unwritable": lambda row: row.event_ids.append("\0"),
    "wrong type": lambda row: row.event_ids.append(object()),
    "other user": lambda row: setattr(row, "user_id", "someone else"),
    "freeze": lambda row: os.kill(os.getpid(), signal.SIGSTOP),
}


class Deployment:
    """The trail projector on a site."""

    def __init__(self, site):
        self.site = site
        self.faults = site.folder / "faults"
        self.faults.mkdir()

    def deploy(self, mark="", **options):
        module = self.site.folder / f"trail_{uuid.uuid4().hex}.py"
        arguments = f"{str(self.faults)!r}, {mark!r}, **{options!r}"
        module.write_text(f"from models import *\nfrom tests.trail import declare\ntrail = declare({arguments})\n")
        self.site.configure(PROJECTOR_MODULES=module)
        if not self.site.value("SELECT to_regclass('trail')"):  # No option changes the schema.
            self.site.load(module)
        return self

    @property
    def projector(self):
        return self.site.service.registry.projector("trail")

    def break_on(self, event, fault="raise"):
        self._write(event["event_id"], fault)

    def break_release(self, mark, fault="raise"):
        self._write(f"every-{mark}", fault)

    def _write(self, name, fault):
        draft = self.site.folder / "fault"
        draft.write_text(fault)
        draft.rename(self.faults / name)

    def fix(self):
        for fault in self.faults.iterdir():
            fault.unlink()

    def applied(self):
        return dict(self.site.sql("SELECT user_id, event_ids FROM trail"))

    def letters(self, state="dead"):
        return self.site.rows("projection_engine.dead_letters", state=state)

    def parked(self):
        return dict(self.site.sql("SELECT ordering_key, position FROM projection_engine.parked"))

    def exhaust_retries(self):
        """In this process, without waiting for the delays."""
        self.site.project()
        while self.site.sql(
            "UPDATE projection_engine.parked SET retry_at = now() WHERE retry_at IS NOT NULL RETURNING 1"
        ):
            self.site.project()


def trails(events):
    """What a calm run gives."""
    expected = {}
    for event in events:
        expected.setdefault(event["user_id"], []).append(event["event_id"])
    return expected
