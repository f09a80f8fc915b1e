"""`projections bq`. Google's libraries load only in the commands that talk to BigQuery."""

from collections.abc import Iterable
from typing import Any

import click

from models.quantities import counted, duration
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

    It checks the connection, the dataset, each table and each view. The exit status is 1 if anything is missing or
    differs.
    """
    from tasks.bigquery import admin

    _report(admin.check(bootstrap.service()))


@bq.command()
def setup() -> None:
    """Create the dataset, tables, columns and views that are missing, and start to queue changes.

    It also updates views that an earlier release created, and it drops nothing. Run it for each release, after
    `projections migrate`.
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
    """Show the queue's totals, each table's problem, and the first ten failed rows.

    The JSON has `enabled`, `queueStats`, `lastSyncAt`, `lastErrorAt`, `lastError`, `oldestPendingSeconds`,
    `overdueCount` (rows pending for more than two intervals), `tableStats` (by PostgreSQL table), `erasures` (users
    still to be deleted from BigQuery) and `redactions` (why any is not complete).
    """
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
    backfill_advice = "has rows from before the sync; run `projections bq backfill`"
    return table["problem"] or (backfill_advice if table["needsBackfill"] else None)


def _section(headings: tuple[str, ...], rows: list[Any]) -> None:
    if rows:
        click.echo()
        print_table(headings, rows)


@bq.command()
def flush() -> None:
    """Send what is queued now, from this process.

    It first waits up to 10 s for a flush that is under way, and it tries each table that is in backoff once. The exit
    status is 1 if a table is still in backoff, or if a row that was queued earlier is still unsent.
    """
    print_outcome(None, outcomes.of_flush(operations.flush(checked_service())), False)


@bq.command()
@click.argument("ids", metavar="[ID]...", nargs=-1, type=int)
def retry(ids: tuple[int, ...]) -> None:
    """Queue the failed rows with these IDs again, or all failed rows. `projections bq status` shows the ids."""
    count = operations.retry(checked_service(), ids or None)["retriedCount"]
    print_outcome(None, outcomes.of_retry(count, len(set(ids))), False)


@bq.command("clear-failed")
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Also drop rows that failed in an outage, and mark as done the redactions that `bq status` left to you.",
)
def clear_failed(everything: bool) -> None:
    """Drop the queued rows that BigQuery refused as invalid.

    Rows that failed only because of an outage are kept, and are sent once BigQuery is back.
    """
    result = operations.clear_failed(checked_service(), everything)
    print_outcome(None, outcomes.of_clearing(result["clearedCount"], result["keptCount"]), False)


@bq.command()
@click.argument("tables", metavar="[TABLE]...", nargs=-1)
def backfill(tables: tuple[str, ...]) -> None:
    """Queue the present rows of each TABLE, or of all exported tables.

    Run it after you turn the sync on, and after you restore a backup. TABLE is the name in PostgreSQL. Events need no
    backfill, but you can name `journal` to send them all again.
    """

    def report(queued: dict[str, int]) -> None:
        print_outcome(None, outcomes.of_backfill(queued), False)

    if not operations.backfill(checked_service(), tables, report):
        report({})
