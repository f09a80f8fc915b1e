"""`projections ingest`."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from tasks import journal, registration
from tasks.errors import Outage, Problem
from tasks.files import label, read_batches
from tasks.service import Service
from workers import bootstrap
from workers.cli.output import printable
from workers.cli.status import wait_and_report


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--wait", is_flag=True, help="Return only once the read models show these events.")
def ingest(files: tuple[str, ...], wait: bool) -> None:
    """Append files of events to the journal: JSON Lines or a JSON array, gzipped or not; - is standard input.

    Good events go in whatever is around them, and running it twice changes nothing. The exit status is 1 if any
    message was rejected or any file could not be read to its end.
    """
    service = bootstrap.service()
    registration.check(service)
    counts: Counter[str] = Counter()
    try:
        whole = [_ingest_file(service, file, counts) for file in files]
    finally:
        click.echo(_summary(counts))
    if wait:
        wait_and_report(service)
    if counts["rejected"] or not all(whole):
        raise click.exceptions.Exit(1)


def _ingest_file(service: Service, file: str, counts: Counter[str]) -> bool:
    """False if it could not be read to its end."""
    try:
        with _progress_bar(file, counts) as advance:
            for receipt in journal.append_each(service, read_batches(file, service.settings.batch_size, advance)):
                counts.update(accepted=receipt.accepted, duplicate=receipt.duplicate, erased=receipt.erased)
                counts.update(rejected=len(receipt.rejections))
                _complain([f"{label(file)}: line {each.message.line}: {each.reason}" for each in receipt.rejections])
    except Outage as outage:
        raise Outage(f"{outage}; run this again when it is back, and what went in is dropped as duplicate") from None
    except Problem as problem:
        _complain([str(problem)])
        return False
    return True


def _summary(counts: Counter[str]) -> str:
    outcomes = ["accepted", "duplicate", "rejected", *(["erased"] if counts["erased"] else [])]
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in outcomes)


def _complain(lines: list[str]) -> None:
    if lines:
        click.echo("\n".join(map(printable, lines)), file=sys.stderr)  # While a bar shows, this writes above it.


@contextmanager
def _progress_bar(file: str, counts: Counter[str]) -> Iterator[Callable[[int, int | None], None]]:
    name = TextColumn("{task.description}", markup=False)
    columns = (name, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.fields[summary]}"))
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(printable(label(file)), total=None, summary="")
        yield lambda read, size: bar.update(task, completed=read, total=size, summary=_summary(counts))
