"""Restart the children that die, with backoff."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import inf
from threading import Event, Thread
from time import monotonic

from tasks.db.errors import Problem
from workers.local.stack.child import Child

logger = logging.getLogger(__name__)

FIRST_DELAY_SECONDS, LAST_DELAY_SECONDS = 0.5, 8
STEADY_SECONDS = 10  # A child that has run this long is restarted at once.


@contextmanager
def supervising(children: Iterable[Child]) -> Iterator[None]:
    """Restart these children while the block runs. Each has a thread, which ends at its next exit after the block."""
    stopping = Event()
    try:
        for child in children:
            Thread(target=_keep_running, args=[child, stopping], daemon=True).start()
        yield
    finally:
        stopping.set()


def next_delay(delay: float, ran_for: float) -> float:
    return 0 if ran_for >= STEADY_SECONDS else min(2 * delay or FIRST_DELAY_SECONDS, LAST_DELAY_SECONDS)


def _keep_running(child: Child, stopping: Event) -> None:
    delay, restarted_at = 0.0, -inf
    while not stopping.is_set():
        child.wait()
        with child.lock:  # Stopping a child also takes this lock, so a stopped child is never restarted.
            if child.running or stopping.is_set():
                continue
            child.kill()
            delay = next_delay(delay, monotonic() - restarted_at)
            logger.warning("Restarting in %g s: %s", delay, child.exit_report())
            if stopping.wait(delay):
                return
            restarted_at = monotonic()
            try:
                child.launch()
            except (Problem, OSError) as error:
                logger.error("%s could not be restarted: %s", child.name, error)
