"""Webhooks a second from one worker; and, behind many waiting timers, how late a due one is and what idling costs."""

import json
import os
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from time import monotonic, sleep

from benchmarks import usage
from benchmarks.figures import heading, line, spread, timed
from benchmarks.ground import Ground, command
from benchmarks.workloads import write_lines
from tasks.operations import control
from tasks.reactions.status import status
from tests.doubles.receiver import Receiver
from workers.local.stack.stack import Stack

_IDLE_SECONDS = 20


def run(ground: Ground, webhooks: int, timers: int) -> None:
    heading("reactions")
    with Receiver() as receiver:
        os.environ["HOOKS_URL"] = receiver.url
        with ground.running(projector_modules=["benchmarks.declared_reactions"], verify_interval_seconds=0) as stack:
            line("idle, with no timers", _idle(ground, stack))
            control.pause(stack.service, "hooks")
            _wish(stack, (f"now_{number}" for number in range(webhooks)), None)
            control.resume(stack.service, "hooks")
            line(f"{webhooks:,} webhooks", f"{webhooks / timed(lambda: _await(receiver, webhooks)):,.0f} a second")
            _wish(stack, (f"later_{number}" for number in range(timers)), datetime.now(UTC) + timedelta(days=1))
            while status(stack.service)[0].waiting:
                sleep(1)
            line(
                f"a due timer among {timers:,} is late by",
                spread([_lateness(stack, receiver, n) for n in range(10)], "s", 2),
            )
            with stack.service.database.transaction() as tx:
                tx.run("CHECKPOINT")
            sleep(_IDLE_SECONDS * 3)  # For autovacuum.
            line(f"idle, with {timers:,} timers", _idle(ground, stack))
            if len({message_id for message_id, _ in receiver.taken}) != webhooks + 10:
                raise SystemExit("a timer was sent early")


def _wish(stack: Stack, users: Iterable[str], at: datetime | None) -> None:
    same = {"event_type": "Wished", "occurred_at": datetime.now(UTC).isoformat(), "at": at and at.isoformat()}
    lines = (json.dumps(same | {"event_id": user, "user_id": user}).encode() for user in users)
    command(stack, "ingest", write_lines(stack.service.settings.projections_data_dir / "wishes.jsonl", lines), "--wait")


def _await(receiver: Receiver, count: int) -> None:
    deadline = monotonic() + 600
    while len(receiver.taken) < count:
        if monotonic() > deadline:
            raise SystemExit(f"only {len(receiver.taken):,} of {count:,} webhooks arrived")
        sleep(0.01)


def _lateness(stack: Stack, receiver: Receiver, number: int) -> float:
    count, at = len(receiver.taken), datetime.now(UTC) + timedelta(seconds=3 + number * 1.1)
    _wish(stack, [f"soon_{number}"], at)
    _await(receiver, count + 1)
    return (datetime.now(UTC) - at).total_seconds()


def _idle(ground: Ground, stack: Stack) -> str:
    pids = {name: child.pid for name, child in stack.children.items()} | {"PostgreSQL": ground.postgres.pid}
    sleep(5)
    before = usage.cpu_seconds(pids)
    sleep(_IDLE_SECONDS)
    return f"{sum((usage.cpu_seconds(pids) - before).values()) / _IDLE_SECONDS:.1%} of a core"
