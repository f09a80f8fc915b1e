"""`python -m chaos`."""

import shutil
import tempfile
from pathlib import Path

import click

from chaos import Failed
from chaos.faults import KINDS
from chaos.rig import running
from chaos.storm import Plan, Storm
from tasks.db.errors import Problem

_COUNT = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=1, help="Decides the events and the faults.")
@click.option("--faults", type=_COUNT, default=len(KINDS), help="How many; the default is one of each kind.")
@click.option("--events", type=_COUNT, default=30_000, help="At least so many; they flow for as long as faults do.")
@click.option("--round", "size", type=_COUNT, default=10, help="Faults between one recovery and the next.")
@click.option(
    "--only", type=click.Choice(list(KINDS)), multiple=True, metavar="KIND", help="Only this kind; repeatable."
)
def main(seed: int, faults: int, events: int, size: int, only: tuple[str, ...]) -> None:
    """Start a service, inject random faults while events flow, and compare its tables with a fault-free run's."""
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    try:
        with running(folder) as rig:
            Storm(rig, Plan(seed, faults, events, size, only or list(KINDS))).run()
    except (Failed, Problem) as failure:
        raise click.ClickException(f"{failure}\nThe logs, events and database of seed {seed} are in {folder}") from None
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
