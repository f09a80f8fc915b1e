"""`projections verify`."""

import json
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, groupby, repeat
from multiprocessing import get_context

import click
import msgspec

from models.quantities import counted
from tasks.db.arguments import key_of, named
from tasks.db.errors import Problem
from tasks.derived import records as derived
from tasks.operations import verification
from tasks.operations.verification import Difference, Job, VerifyReport
from tasks.refold import rebuild_jobs
from workers import bootstrap
from workers.cli.connected import checked_service
from workers.cli.output import json_option, printable, shown
from workers.cli.selection_options import key_option

_KINDS = {"missing": "the row is missing", "extra": "no event explains this row"}


@click.command()
@click.argument("projectors", metavar="[PROJECTOR]...", nargs=-1)
@click.option("--user", metavar="USER", help="Check only this user.")
@key_option
@click.option("--repair", is_flag=True, help="Also write the correct rows and records.")
@json_option
def verify(
    projectors: tuple[str, ...], user: str | None, ordering_key: str | None, repair: bool, as_json: bool
) -> None:
    """Refold each PROJECTOR, or all projectors, and name every stored row and column that differs.

    With no PROJECTOR, it first checks the engine's own records, such as corrections, merges and gaps. It needs no
    worker, and without --repair it changes no row, so it also works on a replica. Where it finds no difference, it
    clears the drift that health reports.

    The exit status is 1 if anything differs, or with --repair if anything could not be repaired.
    """
    service = checked_service()
    for rebuild in rebuild_jobs.progress(service.database):
        click.echo(f"{rebuild['projector']} is being rebuilt, so rows that it has not reached may differ", err=True)
    for name in (name for name, one in derived.of_all(service.database).items() if not one.filled):
        click.echo(f"{name} is being filled, so rows that the fill has not reached may differ", err=True)
    jobs = verification.plan(service, projectors, key := key_of(user, ordering_key), repair)
    prefixes = chain(['{"differences": ['], repeat(","))  # The JSON is written as the differences are found.

    def print_differences(report: VerifyReport) -> None:
        for one in report.differences:
            click.echo(f"{next(prefixes)}\n{_json(one)}" if as_json else printable(_line(one)), nl=not as_json)

    total = verification.summed(service, jobs, _reports(jobs), print_differences, key)
    if key is not None and not total.keys:
        click.echo(f"the journal and the tables have nothing of {named(key)}", err=True)
    if total.cut:
        click.echo("not all of the differences are listed", err=True)
    if as_json:
        counts = f'"keys": {total.keys}, "differing": {total.differing}, "repaired": {total.repaired}'
        click.echo(f"{next(prefixes).removesuffix(',')}], {counts}}}")
    else:
        click.echo(counted(total.differing, "difference") + (f", {total.repaired} repaired" if total.repaired else ""))
    if total.differing > total.repaired:
        raise click.exceptions.Exit(1)


def _check(job: Job) -> VerifyReport:
    return verification.check(bootstrap.service(), job)


def _reports(jobs: list[Job]) -> Iterator[VerifyReport]:
    """Run the jobs on every core, only a few ahead of the output, so that memory stays bounded."""
    processes = min(os.cpu_count() or 1, bootstrap.service().settings.worker_count, len(jobs)) or 1
    pool = ProcessPoolExecutor(processes, get_context("fork"), signal.signal, (signal.SIGINT, signal.SIG_IGN))
    try:
        for _, stage in groupby(jobs, lambda job: job.repair and job.stage):
            ahead = []
            for job in stage:
                ahead.append(pool.submit(_check, job))
                if len(ahead) > 4 * processes:
                    yield ahead.pop(0).result()
            yield from (future.result() for future in ahead)
    except BrokenProcessPool:
        raise Problem("a fold killed its process; `projections rebuild` finds the event and parks it") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _json(difference: Difference) -> str:
    return json.dumps(msgspec.json.decode(msgspec.json.encode(difference)))


def _line(difference: Difference) -> str:
    if difference["kind"] == "record":
        return f"{difference['ordering_key'] or 'the journal'}: {difference['error']}"
    if "table" not in difference:
        verb = "derive the rows of" if difference["projector"] in bootstrap.service().registry.derived else "fold"
        return f"{difference['projector']} cannot {verb} {difference['ordering_key']}: {difference['error']}"
    key = ", ".join(f"{name}={shown(value)}" for name, value in difference["key"].items())
    columns = [f"{name} is {one['stored']}, should be {one['expected']}" for name, one in difference["columns"].items()]
    parts = filter(None, [_KINDS.get(difference["kind"]), *columns, difference.get("error")])
    return f"{difference['table']} ({key}): {'; '.join(parts)}"
