"""`projections ingest`."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable

import click
from msgspec.structs import asdict
from rich.progress import TimeRemainingColumn

from models.events.envelope import Event
from models.events.message import Message, Noticed, Receipt
from models.events.parsed import Parsed
from tasks.db.errors import Outage, Problem
from tasks.files import label, read_batches
from tasks.ingest import intake, notices
from tasks.ingest.dry_run import DryRun
from tasks.operations import exporting
from workers.bootstrap import registry_of
from workers.cli.added_fields import set_option
from workers.cli.connected import checked_service
from workers.cli.output import print_json, printable, progress_bars
from workers.cli.status import wait_and_report
from workers.settings import load_settings

_Append = Callable[[Iterable[list[Message]]], Iterable[Receipt]]


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--wait", is_flag=True, help="Return only once the read models show these events.")
@click.option("--history", is_flag=True, help="Send no messages for these events, however recent they are.")
@click.option("--dry-run", is_flag=True, help="Store nothing, and print each event as it is read. Needs no database.")
@set_option
def ingest(files: tuple[str, ...], added: dict[str, str], wait: bool, history: bool, dry_run: bool) -> None:
    """Append each FILE of events to the journal. A file is JSON Lines, a JSON array or CSV, and may be gzipped.

    A FILE of - is standard input. Valid events are appended even if others are rejected, and ingesting a file twice
    changes nothing. The exit status is 1 if any message was rejected or must wait for a strict projector, or if a file
    could not be read to its end.
    """
    if wait and dry_run:
        raise click.UsageError("--dry-run stores nothing, so there is nothing to --wait for")
    settings = load_settings()
    service = None if dry_run else checked_service()
    appender = service and intake.Appender(service)  # Shared, so that a key's order holds across files.

    def append(batches: Iterable[list[Message]]) -> Iterable[Receipt]:
        batches = exporting.importing(service, batches, history)
        return appender.append_each(batches) if appender else map(dry.append, batches)

    if not service:
        dry = DryRun(registry_of(settings).parser, _print_as_read)
    counts: Counter[str] = Counter()
    try:
        read_to_end = [_ingest_file(append, file, added, settings.batch_size, counts) for file in files]
    finally:
        click.echo(f"nothing was stored; {_summary(counts)}" if dry_run else _summary(counts), err=dry_run)
    if counts["waiting"]:
        raise Outage("the waiting events are not stored; run this again once their projector can check them")
    if wait and service:
        wait_and_report(service, with_inbox=False)
    if counts["rejected"] or not all(read_to_end):
        raise click.exceptions.Exit(1)


def _ingest_file(append: _Append, file: str, added: dict[str, str], batch_size: int, counts: Counter[str]) -> bool:
    """Returns False if the file could not be read to its end."""
    noticed = list[Noticed]()
    try:
        with progress_bars(TimeRemainingColumn()) as bars:
            bar = bars.add_task(printable(label(file)), total=None, note="")

            def advance(read: int, size: int | None) -> None:
                bars.update(bar, completed=read, total=size, note=_summary(counts))

            for receipt in append(read_batches(file, batch_size, advance, added)):
                counts.update(accepted=receipt.accepted, duplicate=receipt.duplicate, erased=receipt.erased)
                counts.update(rejected=len(receipt.rejections), dropped=receipt.dropped, waiting=len(receipt.waiting))
                noticed = notices.summed([*noticed, *receipt.notices])
                _print_errors([f"{label(file)}: line {one.message.line}: {one.reason}" for one in receipt.rejections])
                _print_errors([f"{label(file)}: line {w.message.line}: waiting: {w.reason}" for w in receipt.waiting])
    except Outage as outage:
        raise Outage(f"{outage}; run this again when it is back; stored events are dropped as duplicates") from None
    except Problem as problem:
        _print_errors([str(problem)])
        return False
    finally:
        _print_errors([_notice(file, one) for one in noticed])
    return True


def _notice(file: str, one: Noticed) -> str:
    return f"{label(file)}: line {one.line}: notice: {notices.described(one.event_type, one.count, one.text)}"


def _print_as_read(parsed: Parsed) -> None:
    """Print the fields that projectors would get. An event of an undeclared type has only its envelope."""
    read = {"line": parsed.message.line, "event_type": parsed.event_type, "ordering_key": parsed.ordering_key}
    fields = {name: value for name, value in asdict(parsed.event).items() if value is not None}
    print_json(read | {"declared": type(parsed.event) is not Event, "fields": fields}, indent=None)


def _summary(counts: Counter[str]) -> str:
    outcomes = ["accepted", "duplicate", "rejected", *(one for one in ("erased", "dropped", "waiting") if counts[one])]
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in outcomes)


def _print_errors(lines: list[str]) -> None:
    if lines:
        click.echo("\n".join(map(printable, lines)), file=sys.stderr)  # Rich prints this above a progress bar.
