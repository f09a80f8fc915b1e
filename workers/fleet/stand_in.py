"""The stand-in: one more child of a worker, which keeps its projectors going while Redis refuses work.

It is beat, the queue and a pool process in one: it sweeps each projector in turn and runs the tasks that this wakes.
Like a pool process, it is replaced if a fold ends it. While Redis works, there is none.
"""

import logging
import math
import os
import random
import signal
from collections.abc import Collection, Iterable
from dataclasses import replace
from threading import Event
from time import monotonic, sleep
from typing import Any

from billiard.context import Process
from celery.concurrency.prefork import process_initializer

from tasks.runtime.timing import Timing
from tasks.runtime.wakeups import Work

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.1
_DRAIN_SECONDS = 5


def sweeps(projectors: Iterable[str]) -> list[Work]:
    return [Work("projections.sweep", name, {"projector": name}) for name in projectors]


class StandIn:
    """The worker's side, which is told again and again how Redis is."""

    def __init__(self, app: Any, hostname: str, timing: Timing) -> None:
        self._app, self._hostname, self._timing = app, hostname, timing
        self._process: Any = None
        self._start_at = math.inf
        self._refused_at = -math.inf

    def redis_refused(self, projectors: Collection[str]) -> None:
        self._refused_at = now = monotonic()
        self._start_at = min(self._start_at, now + self._timing.stand_in_start)
        if projectors and now >= self._start_at and not self._running():
            log.warning("Until Redis is back, one process projects %s without it", ", ".join(projectors))
            self._start_at = now + self._timing.stand_in_sweep
            self._process = Process(target=_run, args=(self._app, self._hostname, projectors, os.getpid()), daemon=True)
            self._process.start()

    def redis_works(self) -> None:
        if monotonic() - self._refused_at > self._timing.stand_in_stop:
            self._start_at = math.inf
            if self._running():
                self._process.terminate()

    def close(self) -> None:
        if self._running():
            self._process.terminate()
            self._process.join(_DRAIN_SECONDS)

    def _running(self) -> bool:
        return self._process is not None and self._process.is_alive()


class _Queue:
    """First in, first out, with no task twice. Delayed work is left for the sweep that finds it due."""

    def __init__(self, projectors: Collection[str]) -> None:
        self._projectors = projectors
        self._waiting: dict[str, Work] = {}

    def add(self, work: Iterable[Work]) -> None:
        own = [one for one in work if one.queue in self._projectors and not one.delay]
        for one in random.sample(own, len(own)):  # So that a task that ends the process is not always the first.
            self._waiting.setdefault(one.merge or f"{one.task} {one.arguments}", one)

    def take(self) -> Work | None:
        return self._waiting.pop(next(iter(self._waiting))) if self._waiting else None


def _run(app: Any, hostname: str, projectors: Collection[str], worker_pid: int) -> None:
    """Ends after the current task when it is terminated. Where Linux's signal at a parent's death is missing, as on
    macOS, it also ends then if the worker has been killed."""
    process_initializer(app, hostname)
    stopping, queue, sweep_at = Event(), _Queue(projectors), 0.0
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    service = replace(app.service(), wake=queue.add)
    app.service = lambda: service
    while not stopping.is_set() and os.getppid() == worker_pid:
        if monotonic() >= sweep_at:
            sweep_at = monotonic() + service.timing.stand_in_sweep
            queue.add(sweeps(projectors))
        if work := queue.take():
            app.tasks[work.task].apply(kwargs=work.arguments)
        else:
            sleep(_IDLE_SECONDS)
