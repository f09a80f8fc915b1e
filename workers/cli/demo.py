"""`projections demo`."""

import random
import shlex
import shutil
import sysconfig
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import islice

import click
from tenacity import Retrying, retry_if_exception_type, wait_fixed

from tasks.db.errors import Outage
from tasks.learning.learners import Learner
from tasks.runtime.service import Service
from workers.cli.output import print_fields, print_table
from workers.cli.show import print_learner
from workers.cli.status import status
from workers.cli.up import addresses
from workers.local.demo import Demo, prove, running
from workers.local.simulation import Event, simulate, simulate_live
from workers.local.stack.interrupts import interrupt_on_signals

LEARNERS = 6
DAYS = 28  # Long enough for SM-2 to master an item.
SEED = 1
LIVE_LEARNERS = range(LEARNERS + 1, LEARNERS + 13)
LIVE_PAUSE_SECONDS = 0.5
LIVE_MAX_EVENTS = 8
NEXT = {
    "projections demo --live": "keep it running, and watch the console",
    "projections up": "a stack that keeps its data; then, in another terminal:",
    "projections simulate | projections ingest - --wait": "or ingest a file of your own events",
    "projections show usr_1": "progress, streak and due reviews",
}


@click.command()
@click.option("--live", is_flag=True, help="Afterwards, keep sending events for the console to show, until Ctrl-C.")
@click.pass_context
def demo(context: click.Context, live: bool) -> None:
    """Run simulated learners on a temporary stack, show their read models, and verify them.

    It touches none of your data, servers or subscriptions, and removes the stack when it ends.
    """
    interrupt_on_signals()
    click.secho("Starting PostgreSQL, Redis and Celery workers in a temporary folder", bold=True)
    with running(click.echo) as run:
        where = addresses(run.stack, own_token=(run.stack.folder / "api-token").exists())
        if not live:
            print_fields(where)
        events = _play_history(run)
        context.invoke(status)
        _show_learners(run.stack.service, events)
        _heading("Proof")
        prove(run.stack.service, events)
        click.echo("The journal holds each event once. Folded again from empty, it gives the same rows: 0 differences.")
        if live:
            return _run_live(run, where)
    _heading("The demo's stack is gone. Try next")
    if shutil.which("projections") is None:  # As after `make demo`.
        click.echo(f'export PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"')
    print_fields(NEXT)


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True, fg="cyan")


def _play_history(run: Demo) -> list[Event]:
    _heading(f"{LEARNERS} learners, each in another time zone, study Japanese for {DAYS} days")
    events = list(simulate(LEARNERS, DAYS, SEED, datetime.now(UTC).date()))
    run.play(events)
    repeated = len(events) - len({event["event_id"] for event in events})
    click.echo(f"{len(events):,} events were projected; {repeated} were repeats, and some came late\n")
    return events


def _show_learners(service: Service, events: Sequence[Event]) -> None:
    zones = {event["user_id"]: event["timezone"] for event in events if "user_id" in event}
    _heading("The read models")
    headings = ("learner", "zone", "items", "mastered", "recall", "streak", "longest", "due")
    print_table(headings, [(user, zone, *_figures(Learner(service, user))) for user, zone in sorted(zones.items())])
    _heading(f"projections show {min(zones)}")
    print_learner(Learner(service, min(zones)))


def _figures(learner: Learner) -> tuple[object, ...]:
    row = learner.progress()
    items, streaks = (row["total_items_learned"], row["items_mastered"]), (row["current_streak"], row["longest_streak"])
    return *items, f"{row['average_recall_rate']:.0%}", *streaks, row["items_due_today"] + row["items_overdue"]


def _run_live(run: Demo, where: dict[str, str]) -> None:
    events = simulate_live(LIVE_LEARNERS, SEED, partial(datetime.now, UTC))
    # Retry through outages, so that a user can kill a server and watch the console recover.
    retrying = Retrying(retry=retry_if_exception_type(Outage), wait=wait_fixed(1))
    with suppress(KeyboardInterrupt):
        _heading(f"Live: usr_{LIVE_LEARNERS[0]} to usr_{LIVE_LEARNERS[-1]} are studying now. Ctrl-C stops it")
        print_fields(where | {"Commands": f"export PROJECTIONS_DATA_DIR={shlex.quote(str(run.stack.folder))}"})
        while True:
            retrying(run.send, list(islice(events, random.randint(1, LIVE_MAX_EVENTS))))
            time.sleep(LIVE_PAUSE_SECONDS)
