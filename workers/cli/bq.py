"""`projections bq`. Google's libraries load only in the commands that talk to BigQuery."""

from collections.abc import Iterable
from typing import Any

import click

from models.plurals import counted, duration
from tasks.audit import actions
from tasks.bigquery import operations
from tasks.bigquery.settings import settings_of
from tasks.db.errors import Problem
from workers import bootstrap
from workers.cli.connected import checked_service
from workers.cli.output import json_option, print_fields, print_json, print_outcome, print_table, printable
from workers.outcomes import bigquery as outcomes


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
    print_outcome(None, outcomes.of_flush(operations.flush(checked_service())), False)


@bq.command()
@click.argument("ids", metavar="[ID]...", nargs=-1, type=int)
def retry(ids: tuple[int, ...]) -> None:
    """Queue failed rows again: these, or all of them."""
    count = operations.retry(checked_service(), ids or None)["retriedCount"]
    print_outcome(None, outcomes.of_retry(count, len(set(ids))), False)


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
    result = operations.clear_failed(checked_service(), everything)
    print_outcome(None, outcomes.of_clearing(result["clearedCount"], result["keptCount"]), False)


@bq.command()
@click.argument("tables", metavar="[TABLE]...", nargs=-1)
def backfill(tables: tuple[str, ...]) -> None:
    """Queue the rows that were there before sync was on.

    TABLE is a table in PostgreSQL. Events need no backfill; name `journal` to send them all again.
    """

    def tell(queued: dict[str, int]) -> None:
        print_outcome(None, outcomes.of_backfill(queued), False)

    if not operations.backfill(checked_service(), tables, tell):
        tell({})
