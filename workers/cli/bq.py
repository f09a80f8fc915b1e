"""`projections bq`. Google's libraries load only in the commands that talk to BigQuery."""

from collections.abc import Iterable
from typing import Any

import click

from models.plurals import counted
from tasks.audit import actions
from tasks.bigquery import backfill as backfilling
from tasks.bigquery import operations
from tasks.bigquery.settings import settings_of
from tasks.db.errors import Problem
from workers import bootstrap
from workers.cli.connected import checked_service
from workers.cli.output import duration, json_option, print_fields, print_json, print_table, printable


@click.group()
def bq() -> None:
    """Set up, monitor and repair the sync to BigQuery."""


@bq.command()
def check() -> None:
    """Compare BigQuery with the declared exports.

    It tries the connection, the dataset, each table and each view, and fails if anything is missing or differs.
    """
    from tasks.bigquery import admin

    _report(admin.check(bootstrap.service()))


@bq.command()
def setup() -> None:
    """Create the dataset, tables and views that are missing.

    It also starts the queueing of changes. Nothing is ever dropped.
    """
    from tasks.bigquery import admin

    with actions.recording(service := checked_service(), "bq setup"):
        _report(admin.set_up(service))


def _report(findings: Iterable[tuple[str, str, bool]]) -> None:
    faults = 0
    for name, finding, fine in findings:
        click.echo(printable(f"{name}: {finding}"))
        faults += not fine
    if faults:
        raise Problem(f"BigQuery differs from the exports in {counted(faults, 'place')}")


@bq.command()
@json_option
def status(as_json: bool) -> None:
    """Show the queue, and why a table cannot be sent to."""
    service = checked_service()
    found = operations.status(service)
    if as_json:
        return print_json(found)
    waited = found["oldestPendingSeconds"]
    on = "on" if settings_of(service).bq_sync_enabled else "on in the database, though not in this command's settings"
    print_fields(
        {
            "sync": on if found["enabled"] else "off",
            "rows": [f"{count} {state}" for state, count in found["queueStats"].items()],
            "oldest pending": None if waited is None else duration(waited),
            "last sync": found["lastSyncAt"],
            "last error": found["lastError"] and f"{found['lastErrorAt']} {found['lastError']}",
            "users to delete": [fact for fact in found["erasures"].values() if fact],
            "redactions": found["redactions"],
        }
    )
    tables = [(name, t["pending"], t["synced"], t["failed"], _advice(t)) for name, t in found["tableStats"].items()]
    _section(("table", "pending", "synced", "failed", "problem"), tables)
    failed = [(row["id"], row["table"], row["recordId"], row["error"]) for row in operations.failed_rows(service)]
    return _section(("failed id", "table", "record", "error"), failed)


def _advice(table: dict[str, Any]) -> str | None:
    older = "has rows from before the sync; run `projections bq backfill`"
    return table["problem"] or (older if table["needsBackfill"] else None)


def _section(headings: tuple[str, ...], rows: list[Any]) -> None:
    if rows:
        click.echo()
        print_table(headings, rows)


@bq.command()
def flush() -> None:
    """Send what is queued now, from this process.

    A table that is backing off is tried once. The command fails if a table still cannot be sent to.
    """
    service = checked_service()
    click.echo(f"{operations.flush(service)['flushedCount']} flushed")
    found = operations.status(service)
    if failed := found["queueStats"]["failed"]:
        click.echo(f"{failed} failed; see `projections bq status`")
    if waiting := [f"{name}: {table['problem']}" for name, table in found["tableStats"].items() if table["problem"]]:
        raise Problem("\n".join(["some tables cannot be sent to", *map(printable, waiting)]))


@bq.command()
@click.argument("ids", metavar="[ID]...", nargs=-1, type=int)
def retry(ids: tuple[int, ...]) -> None:
    """Queue failed rows again: these, or all of them."""
    count = operations.retry(checked_service(), ids or None)["retriedCount"]
    click.echo(f"{count} queued again")
    if count < len(set(ids)):
        raise Problem(f"no failed row has {len(set(ids)) - count} of these ids; see `projections bq status`")


@bq.command("clear-failed")
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Also drop rows that failed only in an outage, and redactions that you made by hand.",
)
def clear_failed(everything: bool) -> None:
    """Drop the rows that failed as invalid.

    Rows that failed only because of an outage are kept, because they are sent once BigQuery is back.
    """
    service = checked_service()
    click.echo(f"{operations.clear_failed(service, everything)['clearedCount']} cleared")
    if kept := operations.status(service)["queueStats"]["failed"]:
        click.echo(f"{kept} kept, because they failed only in an outage; --all drops them too")


@bq.command()
@click.argument("tables", metavar="[TABLE]...", nargs=-1)
def backfill(tables: tuple[str, ...]) -> None:
    """Queue the rows that were there before sync was on.

    TABLE is a table in PostgreSQL. Events need no backfill; name `journal` to send them all again.
    """
    with actions.recording(service := checked_service(), "bq backfill", tables=tables):
        for table, count in backfilling.backfill(service, tables):
            click.echo(f"{table}: {count} queued")
