"""The runner's process: one more child of a worker, beside its pool, so that neither waits for the other.

It also polls the inbox, and sweeps the projectors that have a lease, which beat leaves out. While no worker can take
their tasks, as when Redis is down, it runs those by itself. Like a pool process, it is replaced if a fold ends it.
"""

import logging
import os
import random
import signal
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf
from multiprocessing.sharedctypes import RawValue
from time import monotonic, sleep
from typing import Any

from billiard.context import Process
from celery.concurrency.prefork import process_initializer

from tasks.db.errors import Outage
from tasks.inbox.polling import Poller
from tasks.journal.append_signal import Tail
from tasks.projection.runner import Runner
from tasks.runtime.service import Service
from tasks.runtime.wakeups import Work, sweep

log = logging.getLogger(__name__)

NAME = "Runner"
_POLL_SECONDS = 0.1
_DRAIN_SECONDS = 5


class RunnerProcess:
    """The worker's side."""

    def __init__(self, app: Any, hostname: str) -> None:
        self._app, self._hostname = app, hostname
        self._process: Any = None
        self._projectors: Sequence[str] = ()
        self._deadline = RawValue("d", inf)  # For its present step. A fold that hangs in C code takes no signal.

    def keep(self, projectors: Sequence[str]) -> None:
        """Have one running for these projectors. They change when the worker is told to drop or add a queue."""
        if self._process and not self._process.is_alive():
            log.warning("The runner has ended with status %s, so it is replaced", self._process.exitcode)
            self.stop(0)
        elif self._process and monotonic() > self._deadline.value:
            log.warning("The runner has stood still in a step, so it is replaced")
            self.stop(0)
        if projectors != self._projectors or not self._process:
            self.stop()
            self._projectors = projectors
            if projectors:
                self._process = Process(
                    None, _run, NAME, (self._app, self._hostname, os.getpid(), self._deadline), daemon=True
                )
                self._process.start()

    def stop(self, seconds: float = _DRAIN_SECONDS) -> None:
        if self._process and self._process.is_alive():
            self._process.terminate()
            self._process.join(seconds)
        if self._process and self._process.is_alive():
            os.kill(self._process.pid, signal.SIGKILL)
            self._process.join(_DRAIN_SECONDS)
        self._process, self._deadline.value = None, inf


class _Loop:
    def __init__(self, app: Any, hostname: str, deadline: Any) -> None:
        self._app, self._fleet, self._deadline = app, app.service(), deadline
        self._service: Service = replace(self._fleet, wake=self._wake)
        app.service = lambda: self._service
        self.runner, self._tail = Runner(self._service, hostname), Tail(self._service.broker)
        self.inbox = Poller(self._service, hostname)
        self._queues = {projector.name for projector in self._service.worker.projectors}
        self._alone = False  # No worker takes the tasks of those queues.
        self._tasks: dict[str, Work] = {}  # First in, first out, with no task twice.
        self._swept_at: dict[str, float] = {}
        self._tick_at = 0.0

    def turn(self) -> None:
        if monotonic() >= self._tick_at:
            self._tick()
        self._deadline.value = monotonic() + self._service.timing.fold_grace + 10 * self._service.timing.runner_step
        more = bool(self.runner.members) and self.runner.step()
        self._deadline.value = inf
        if self._tasks:
            work = self._tasks.pop(next(iter(self._tasks)))
            self._app.tasks[work.task].apply(kwargs=work.arguments)
        ends = 0 if more or self._tasks else min(self._tick_at, monotonic() + _POLL_SECONDS if self._alone else inf)
        while self._rest(ends) and monotonic() < ends:
            pass

    def _rest(self, ends: float) -> bool:
        """Look at the inbox, and wait until that is due again. False if an append was signalled meanwhile."""
        self.inbox.poll_if_due()
        seconds = max(min(ends, self.inbox.due_at) - monotonic(), 0)
        if self._alone or not self.runner.members:
            self._tail.close()
            sleep(seconds)
            return True
        self._tail.wait(seconds)
        return self._tail.timed_out

    def _tick(self) -> None:
        service, self._alone = self._service, True
        with suppress(Outage):
            self._alone = service.heartbeats.served(self._queues) != self._queues
        leased = self.runner.renew(with_redis=not self._alone)
        self.inbox.renew(with_redis=not self._alone)
        self._tick_at = (now := monotonic()) + service.timing.runner_tick
        for one in service.worker.projectors if self._alone else leased:
            if self._alone or now - self._swept_at.setdefault(one.name, now) >= service.sweep_interval(one):
                self._swept_at[one.name] = now
                self._queue([sweep(one.name)])

    def _wake(self, work: Iterable[Work]) -> None:
        """Delayed work is left for the sweep that finds it due."""
        if self._alone:
            self._queue([one for one in work if one.queue in self._queues and not one.delay])
        else:
            self._fleet.wake(work)

    def _queue(self, work: list[Work]) -> None:
        for one in random.sample(work, len(work)):  # So that a task that ends the process is not always the first.
            self._tasks.setdefault(one.merge or f"{one.task} {one.arguments}", one)


def _run(app: Any, hostname: str, worker_pid: int, deadline: Any) -> None:
    """Where Linux's signal at a parent's death is missing, as on macOS, it ends by itself after its worker."""
    process_initializer(app, hostname)
    loop = _Loop(app, hostname, deadline)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        while os.getppid() == worker_pid:
            loop.turn()
    finally:
        loop.runner.release(loop.runner.members)
        loop.inbox.release()
