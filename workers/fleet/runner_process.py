"""The runner's process. It is a child of the worker outside the pool, so it never waits for a free pool process.

The process also polls the inbox, and sweeps the projectors that it has leased, which beat skips. While no worker can
take those projectors' tasks, as when Redis is down, it runs the tasks itself. The worker replaces it if it crashes.
It announces the worker's database too, because the worker's main process must never wait for PostgreSQL.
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

from tasks.db.errors import Outage, Problem
from tasks.deploy import registration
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
    """The worker's handle on the process, which starts, watches and stops it."""

    def __init__(self, app: Any, hostname: str) -> None:
        self._app, self._hostname = app, hostname
        self._process: Any = None
        self._projectors: Sequence[str] = ()
        self._deadline = RawValue("d", inf)  # Of the current step. A fold that hangs in C code must be killed.

    def ensure_running(self, projectors: Sequence[str]) -> None:
        """Start the process, or replace it if it has died or hung, or if the worker's projectors have changed."""
        if self._process and not self._process.is_alive():
            log.warning("The runner has ended with status %s, so it is replaced", self._process.exitcode)
            self.stop(0)
        elif self._process and monotonic() > self._deadline.value:
            log.warning("The runner has stalled in a step, so it is replaced")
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
        self._standalone = False  # True while some of those queues have no worker, so this loop runs their tasks.
        self._tasks: dict[str, Work] = {}  # First in, first out, with no task twice.
        self._swept_at: dict[str, float] = {}
        self._tick_at = 0.0
        self._database_id: str | None = None

    def run_once(self) -> None:
        if monotonic() >= self._tick_at:
            self._tick()
        self._deadline.value = monotonic() + self._service.timing.fold_grace + 10 * self._service.timing.runner_step
        more = bool(self.runner.members) and self.runner.step()
        self._deadline.value = inf
        if self._tasks:
            work = self._tasks.pop(next(iter(self._tasks)))
            self._app.tasks[work.task].apply(kwargs=work.arguments)
        ends = (
            0 if more or self._tasks else min(self._tick_at, monotonic() + _POLL_SECONDS if self._standalone else inf)
        )
        while self._idle(ends) and monotonic() < ends:
            pass

    def _idle(self, ends: float) -> bool:
        """Poll the inbox, then wait until its next poll or `ends`. Return False if an append was signalled."""
        self.inbox.poll_if_due()
        seconds = max(min(ends, self.inbox.due_at) - monotonic(), 0)
        if self._standalone or not self.runner.members:
            self._tail.close()
            sleep(seconds)
            return True
        self._tail.wait(seconds)
        return self._tail.timed_out

    def _tick(self) -> None:
        service, self._standalone = self._service, True
        with suppress(Outage):
            self._standalone = service.heartbeats.served(self._queues) != self._queues
        if not self._standalone:
            self._announce_database()
        leased = self.runner.renew(with_redis=not self._standalone)
        self.inbox.renew(with_redis=not self._standalone)
        self._tick_at = (now := monotonic()) + service.timing.runner_tick
        for one in service.worker.projectors if self._standalone else leased:
            if self._standalone or now - self._swept_at.setdefault(one.name, now) >= service.sweep_interval(one):
                self._swept_at[one.name] = now
                self._queue([sweep(one.name)])

    def _announce_database(self) -> None:
        """Read the id each time, since an upgrade or a restore can put another cluster behind the same URL."""
        with suppress(Problem):  # During an outage, the last id still keeps other deployments off the broker.
            self._database_id = registration.database_id(self._service)
        if self._database_id:
            self._service.heartbeats.announce_database(self._database_id)

    def _wake(self, work: Iterable[Work]) -> None:
        """Send the tasks, or queue them locally when standalone. A later sweep finds the delayed tasks."""
        if self._standalone:
            self._queue([one for one in work if one.queue in self._queues and not one.delay])
        else:
            self._fleet.wake(work)

    def _queue(self, work: list[Work]) -> None:
        for one in random.sample(work, len(work)):  # Shuffled, so that a task that crashes cannot starve the others.
            self._tasks.setdefault(one.merge or f"{one.task} {one.arguments}", one)


def _run(app: Any, hostname: str, worker_pid: int, deadline: Any) -> None:
    """The process's main function. It checks that its worker lives, since macOS sends no signal when a parent dies."""
    process_initializer(app, hostname)
    loop = _Loop(app, hostname, deadline)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        while os.getppid() == worker_pid:
            loop.run_once()
    finally:
        loop.runner.release(loop.runner.members)
        loop.inbox.release()
