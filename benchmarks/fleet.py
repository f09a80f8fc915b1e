"""Horizontal scaling: workers that share only the database and broker are added during a backlog, then removed."""

import os
from contextlib import ExitStack
from time import perf_counter, sleep

from benchmarks.figures import heading, line
from benchmarks.ground import ROOT, Ground
from benchmarks.slow_projector import WAIT_SECONDS
from benchmarks.workloads import Workload
from models.events.message import Message
from tasks.ingest import intake
from tasks.projection import checkpoints
from tasks.queries.waits import wait_for_projectors
from tasks.runtime.service import Service
from workers.local.stack.child import Child
from workers.local.stack.processes import eventually
from workers.local.stack.stack import WORKER

_MODULE = "benchmarks.slow_projector"
_SIZES = (1, 2, 4, 8, 16, 8)
_APPLIED = "SELECT coalesce(sum(recalls), 0)::bigint FROM slow_counts"


def run(ground: Ground, seconds: float) -> None:
    heading(f"workers join and leave: a projector that waits {WAIT_SECONDS * 1000:g} ms an event")
    with ground.empty(projector_modules=_MODULE) as service, ExitStack() as cleanup:
        workers: list[Child] = []
        recalls = (line for line in Workload("fleet", users=2000).reviews_only() if b"ItemRecalled" in line)
        sent, rates = 0, []
        for size in _SIZES:
            wanted = service.database.value(_APPLIED) + round(max(size, len(workers)) * (seconds + 25) / WAIT_SECONDS)
            sent += intake.append(service, [Message(next(recalls)) for _ in range(wanted - sent)]).accepted
            _resize(ground, service, workers, size, cleanup)
            rates.append(_rate(service, seconds))
            line(f"{size} workers", f"{rates[-1]:,.0f} events/s, {rates[-1] / rates[0] / size:.0%} of linear")
        _finish(service, sent)


def _resize(ground: Ground, service: Service, workers: list[Child], size: int, cleanup: ExitStack) -> None:
    """Start or stop workers until there are `size`. Half of the surplus stop gracefully, and half are killed."""
    shared = {"DATABASE_URL": service.settings.database, "REDIS_URL": service.settings.broker}
    environment = os.environ | shared | {"PROJECTOR_MODULES": _MODULE, "PYTHONPATH": str(ROOT)}
    while len(workers) > size:
        (Child.stop if len(workers) % 2 else Child.kill)(workers.pop())
    for number in range(len(workers), size):
        name = f"slow-{number}"
        command = (*WORKER, "-n", f"{name}@%h", "-Q", "slow", "-c", "1")
        workers.append(Child(name, ground.folder / name, command, environment))
        cleanup.callback(workers[-1].kill)
        workers[-1].launch()
    logs = [worker.folder / f"{worker.name}.log" for worker in workers]
    if not eventually(lambda: all("ready." in log.read_text() for log in logs), 120):
        raise SystemExit("the workers did not start")
    checkpoints.wake_behind(service, service.registry.projector("slow"))  # Beat would normally do this.


def _rate(service: Service, seconds: float) -> float:
    sleep(1)
    started, before = perf_counter(), service.database.value(_APPLIED)
    sleep(seconds)
    return (service.database.value(_APPLIED) - before) / (perf_counter() - started)


def _finish(service: Service, sent: int) -> None:
    service.registry.projectors = {"slow": service.registry.projector("slow")}  # The others have no worker.
    wait_for_projectors(service)
    if (applied := service.database.value(_APPLIED)) != sent:
        raise SystemExit(f"{sent:,} events were sent, but {applied:,} counted")
