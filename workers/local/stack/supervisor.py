"""Restart the children that die, with backoff."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event, Lock, Thread

from tasks.db.errors import Problem
from workers.local.stack.child import Child

logger = logging.getLogger(__name__)

WATCH_SECONDS = 0.2
DELAYS_SECONDS = (0, 0.5, 1, 2, 4, 8)
STEADY_SECONDS = 10  # A child that has run this long starts from the first delay again.


@dataclass
class BackOff:
    deaths: int = 0
    restart_at: float = 0
    waiting: bool = False

    def died(self, now: float) -> float:
        """Returns how long to wait."""
        self.deaths = self.deaths + 1 if now - self.restart_at < STEADY_SECONDS else 1
        delay = DELAYS_SECONDS[min(self.deaths, len(DELAYS_SECONDS)) - 1]
        self.restart_at, self.waiting = now + delay, True
        return delay


class Supervisor:
    def __init__(self, children: Mapping[str, Child]) -> None:
        self._children = children
        self._back_offs: defaultdict[str, BackOff] = defaultdict(BackOff)
        self._holds: defaultdict[str, Lock] = defaultdict(Lock)
        self._stopping = Event()
        self._thread = Thread(target=self._watch, name="supervisor", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    @contextmanager
    def held(self, name: str) -> Iterator[Child]:
        """Within the block the child is not restarted, so an outage can be made to last."""
        with self._holds[name]:
            yield self._children[name]

    def _watch(self) -> None:
        while not self._stopping.wait(WATCH_SECONDS):
            for name, child in self._children.items():
                if self._holds[name].acquire(blocking=False):
                    try:
                        self._restart_if_dead(child, self._back_offs[name])
                    except (Problem, OSError) as error:
                        logger.error("%s could not be restarted: %s", name, error)
                    finally:
                        self._holds[name].release()

    def _restart_if_dead(self, child: Child, back_off: BackOff) -> None:
        if child.running:
            back_off.waiting = False
            return
        if not back_off.waiting:
            child.clean_up_if_dead()
            logger.warning("Restarting in %g s: %s", back_off.died(time.monotonic()), child.exit_report())
        if time.monotonic() >= back_off.restart_at:
            back_off.waiting = False
            child.launch()
