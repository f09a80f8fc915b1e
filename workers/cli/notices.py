"""`projections notices`."""

import click

from tasks.ingest import notices as stored_notices
from tasks.queries import event_types
from workers.cli.connected import checked_service
from workers.cli.output import json_option, print_outcome, print_records
from workers.outcomes import notices as outcomes


@click.group()
def notices() -> None:
    """List or dismiss notices. A notice reports events that were accepted, but probably not read as intended."""


@notices.command("list")
@json_option
def list_notices(as_json: bool) -> None:
    """List the notices by event type and kind, the latest first."""
    columns = "event_type", "kind", "count", "noticed_at", "event_id", "text"
    print_records(event_types.noticed(checked_service()), "notices", as_json, columns)


@notices.command()
@click.option("--type", "event_type", metavar="TYPE", help="Only notices of this event type.")
@click.option("--kind", metavar="KIND", help="Only notices of this kind.")
@click.option("--all", "everything", is_flag=True, help="Dismiss every notice.")
@json_option
def dismiss(event_type: str | None, kind: str | None, everything: bool, as_json: bool) -> None:
    """Remove notices. A notice comes back when a new event causes it.

    The exit status is 1 if new events renewed a notice while it was being dismissed.
    """
    counts = stored_notices.dismiss(checked_service(), event_type, kind, everything=everything)
    print_outcome(counts, outcomes.dismissed(counts), as_json)
