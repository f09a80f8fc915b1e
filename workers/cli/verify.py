"""`projections verify`."""

import json
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from typing import Any

import click
import msgspec

from tasks import rebuilds, verification
from tasks.counting import counted
from tasks.errors import Problem
from tasks.verification import Job, Report
from workers import bootstrap
from workers.cli.connected import checked_service
from workers.cli.output import json_option, printable, shown

_KINDS = {"missing": "the row is missing", "extra": "no event explains this row"}


@click.command()
@click.argument("projectors", metavar="[PROJECTOR]...", nargs=-1)
@click.option("--user", help="Only this user.")
@click.option("--repair", is_flag=True, help="Also write the right rows.")
@json_option
def verify(projectors: tuple[str, ...], user: str | None, repair: bool, as_json: bool) -> None:
    """Fold the journal from empty and name each row and column that differs from it. Needs no worker.

    The exit status is 1 if any differs, or with --repair if any is left differing.
    """
    service = checked_service()
    for rebuild in rebuilds.progress(service.database):
        click.echo(f"{rebuild['projector']} is being rebuilt, so rows that it has not reached may differ", err=True)
    jobs = verification.plan(service, projectors, user, repair)
    printer = _JsonPrinter() if as_json else _Printer()
    total = verification.summed(service, jobs, _reports(jobs), printer.add)
    if user is not None and not total.keys:
        click.echo(f"the journal and the tables have nothing of the user {user!a}", err=True)
    printer.finish(total)
    if total.differing > total.repaired:
        raise click.exceptions.Exit(1)


def _check(job: Job) -> Report:
    return verification.check(bootstrap.service(), job)


def _reports(jobs: list[Job]) -> Iterator[Report]:
    """On every core, a few jobs ahead of the printer, so that memory does not grow with the damage."""
    processes = min(os.cpu_count() or 1, bootstrap.service().settings.worker_count, len(jobs))
    pool = ProcessPoolExecutor(processes, get_context("fork"), signal.signal, (signal.SIGINT, signal.SIG_IGN))
    try:
        ahead = []
        for job in jobs:
            ahead.append(pool.submit(_check, job))
            if len(ahead) > 4 * processes:
                yield ahead.pop(0).result()
        yield from (future.result() for future in ahead)
    except BrokenProcessPool:
        raise Problem("a fold killed its process; `projections rebuild` finds the event and parks it") from None
    finally:
        pool.shutdown(cancel_futures=True)


class _Printer:
    def add(self, report: Report) -> None:
        for difference in report.differences:
            click.echo(printable(_line(difference)))

    def finish(self, total: Report) -> None:
        repaired = f", {total.repaired} repaired" if total.repaired else ""
        click.echo(f"{counted(total.differing, 'difference')}{repaired}")


class _JsonPrinter(_Printer):
    """One JSON object, written as its differences are found."""

    opening = '{"differences": ['
    before = opening

    def add(self, report: Report) -> None:
        for difference in report.differences:
            click.echo(f"{self.before}\n{json.dumps(msgspec.json.decode(msgspec.json.encode(difference)))}", nl=False)
            self.before = ","

    def finish(self, total: Report) -> None:
        counts = f'"keys": {total.keys}, "differing": {total.differing}, "repaired": {total.repaired}'
        click.echo(f"{self.before if self.before == self.opening else ''}], {counts}}}")


def _line(difference: dict[str, Any]) -> str:
    if "error" in difference:
        return f"{difference['projector']} cannot fold {difference['ordering_key']}: {difference['error']}"
    key = ", ".join(f"{name}={shown(value)}" for name, value in difference["key"].items())
    columns = [f"{name} is {one['stored']}, should be {one['expected']}" for name, one in difference["columns"].items()]
    return f"{difference['table']} ({key}): {_KINDS.get(difference['kind']) or '; '.join(columns)}"
