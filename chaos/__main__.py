"""`python -m chaos`."""

import shutil
import tempfile
from pathlib import Path

import click

from chaos import Failed
from chaos.faults import KINDS
from chaos.rig import running
from chaos.run import Plan, Run
from tasks.db.errors import Problem

_COUNT = click.IntRange(min=1)
_KINDS = "\b\nKinds of fault (to kill is to send SIGKILL):\n" + "\n".join(
    f"  {name:20} {method.__doc__}" for name, method in KINDS.items()
)


@click.command(context_settings={"show_default": True}, epilog=_KINDS)
@click.option("--seed", default=1, help="Decides the events and the faults. Timing still varies between runs.")
@click.option("--faults", type=_COUNT, default=len(KINDS), help="How many. Every kind comes once before any repeats.")
@click.option("--events", type=_COUNT, default=30_000, help="The least number of events. They flow until faults end.")
@click.option("--round", "size", type=_COUNT, default=10, help="Faults before each recovery. 1 times each fault alone.")
@click.option(
    "--only", type=click.Choice(list(KINDS)), multiple=True, metavar="KIND", help="Inject only this kind. Repeatable."
)
def main(seed: int, faults: int, events: int, size: int, only: tuple[str, ...]) -> None:
    """Start a service, inject random faults while events flow, and compare its tables with a fault-free run's.

    The service has real PostgreSQL and Redis, two workers, beat and the bridge, all on loopback. Pub/Sub and BigQuery
    are doubles. Settings in your environment are ignored.

    \b
    The run fails, and keeps its logs and database, if:
      - the journal, the gaps or any table differs from the fault-free run's;
      - a rebuild found more wrong rows than were damaged on purpose;
      - there is a dead letter, a rejected message or a failed rebuild;
      - a polling client saw a user vanish or a total fall, with no correction;
      - BigQuery, a mirror or a rollup differs from its source;
      - a reaction's message never arrived, or arrived under two ids;
      - a process exited by itself, or any work stayed stuck for 120 s.

    A recovery lasts from the end of a round's last fault until every table reflects the events sent by then. The run
    reports the median and the longest against targets of 10 s and 30 s, but missing those does not fail it.
    """
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    try:
        with running(folder) as rig:
            Run(rig, Plan(seed, faults, events, size, only or list(KINDS))).run()
    except (Failed, Problem) as failure:
        raise click.ClickException(f"{failure}\nThe logs, events and database of seed {seed} are in {folder}") from None
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
