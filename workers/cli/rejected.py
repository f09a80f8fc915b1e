"""`projections rejected`."""

from typing import Any

import click

from tasks.db.errors import Outage
from tasks.ingest import rejected as quarantined
from tasks.journal.selection import Selection
from workers.cli.connected import checked_service
from workers.cli.output import json_option, limit_option, print_fields, print_json, print_records, print_result
from workers.cli.selection_options import filters, targets


@click.group()
def rejected() -> None:
    """Messages that are not valid events, or that an inline projector refused."""


@rejected.command("list")
@filters
@limit_option
@json_option
def list_messages(limit: int, as_json: bool, **chosen: Any) -> None:
    """List rejected messages with their reasons, the oldest first."""
    messages = quarantined.select(checked_service(), Selection(**chosen), limit + 1)
    print_records(messages, "rejected messages", as_json, ("id", "rejected_at", "user_ids", "reason"), limit)


@rejected.command()
@click.argument("message_id", metavar="ID", type=int)
@json_option
def show(message_id: int, as_json: bool) -> None:
    """Show a rejected message with its bytes."""
    (print_json if as_json else print_fields)(quarantined.show(checked_service(), message_id))


@rejected.command()
@targets
@json_option
def retry(everything: bool, as_json: bool, **chosen: Any) -> None:
    """Try to append the messages again. Exits with 1 if any is still rejected, or must wait."""
    counts = quarantined.retry(checked_service(), Selection(**chosen), everything)
    print_result(counts, ", ".join(f"{count} {outcome}" for outcome, count in counts.items()), as_json)
    if "waiting" in counts:
        raise Outage("a strict projector cannot check the waiting ones now, so they stay; see `projections status`")
    if counts["rejected"]:
        raise click.exceptions.Exit(1)
