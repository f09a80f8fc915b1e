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
    """List, show, retry or dismiss the messages that were not valid events, or that an inline projector refused."""


@rejected.command("list")
@filters
@click.option(
    "--state",
    type=click.Choice(get_args(quarantined.State)),
    default="open",
    show_default=True,
    help="Only messages in this state. `resent` means that the event was later sent correctly.",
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
    """Show the rejected message ID with its bytes and the reason."""
    (print_json if as_json else print_fields)(quarantined.show(checked_service(), message_id))


@rejected.command()
@targets
@json_option
def retry(everything: bool, as_json: bool, **chosen: Any) -> None:
    """Validate and append rejected messages again, as after a change to an event type.

    Choose the messages by ID, by filters, or with --all. The exit status is 1 if any is rejected again or must wait.
    """
    counts = quarantined.retry(checked_service(), Selection(**chosen), everything)
    print_outcome(counts, outcomes.retried(counts), as_json)


@rejected.command()
@targets
@json_option
def dismiss(everything: bool, as_json: bool, **chosen: Any) -> None:
    """Stop counting rejected messages as open.

    Choose the messages by ID, by filters, or with --all. A message that only waits for a damaged archive segment or for
    an erasure cannot be dismissed, and makes the exit status 1.
    """
    counts = quarantined.dismiss(checked_service(), Selection(**chosen), everything)
    print_outcome(counts, outcomes.dismissed(counts), as_json)
