"""An interruption that comes after its fold has ended harms nothing else."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from models import Projector
from tasks.db.errors import TooSlow
from tasks.projection import fold_watchdog
from tasks.projection.fold_watchdog import Watchdog, interrupt
from tests.site import PATIENCE_SECONDS

HASTY = Projector("hasty", time_limit=0.01)


def test_a_thread_that_has_left_its_fold_is_not_interrupted(site, monkeypatch):
    decided, left, sent = Event(), Event(), Event()

    def interrupt_late(thread):
        decided.set()
        left.wait(PATIENCE_SECONDS)
        interrupt(thread)
        sent.set()

    def fold_and_then_write():
        with (watchdog := Watchdog(site.service, HASTY)).running(1):
            watchdog.folding(1)
            decided.wait(PATIENCE_SECONDS)
            watchdog.pause()
            left.set()
            return sent.wait(PATIENCE_SECONDS)

    monkeypatch.setattr(fold_watchdog, "interrupt", interrupt_late)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(fold_and_then_write).result()


def test_an_interruption_that_lands_between_two_folds_fails_only_the_attempt(site):
    def overrun_where_no_driver_catches_it():
        with (watchdog := Watchdog(site.service, HASTY, name="hasty")).running(1):
            watchdog.folding(1)
            while True:
                pass

    with ThreadPoolExecutor() as pool, pytest.raises(TooSlow, match="time limit"):
        pool.submit(overrun_where_no_driver_catches_it).result()
    assert Watchdog(site.service, HASTY, name="hasty").crash is None
