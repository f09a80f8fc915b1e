"""`projections rejected`."""

from typing import Any, get_args

import click

from tasks.ingest import rejected as quarantined
from tasks.journal.selection import Selection
from workers.cli.connected import checked_service
from workers.cli.output import json_option, limit_option, print_fields, print_json, print_outcome, print_records
from workers.cli.selection_options import filters, targets
from workers.outcomes import rejected as outcomes


@click.group()
def rejected() -> None:
    """Messages that are not valid events, or that an inline projector refused."""


@rejected.command("list")
@filters
@click.option(
    "--state",
    type=click.Choice(get_args(quarantined.State)),
    default="open",
    show_default=True,
    help="A message that was later sent correctly is resent.",
)
@limit_option
@json_option
def list_messages(state: quarantined.State, limit: int, as_json: bool, **chosen: Any) -> None:
    """List rejected messages with their reasons, the oldest first."""
    messages = quarantined.select(checked_service(), Selection(**chosen), limit + 1, state=state)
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
    print_outcome(counts, outcomes.retried(counts), as_json)


@rejected.command()
@targets
@json_option
def dismiss(everything: bool, as_json: bool, **chosen: Any) -> None:
    """Stop counting the messages. Exits with 1 if any stays, since it only waits for a segment or an erasure."""
    counts = quarantined.dismiss(checked_service(), Selection(**chosen), everything)
    print_outcome(counts, outcomes.dismissed(counts), as_json)
