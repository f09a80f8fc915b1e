"""`projections rejected`."""

from typing import Any

import click

from tasks import rejected as kept
from tasks.selection import Selection
from workers.cli.choosing import filters, targets
from workers.cli.connected import checked_service
from workers.cli.output import json_option, limit_option, print_fields, print_json, print_table, say_if_cut


@click.group()
def rejected() -> None:
    """Messages that are no valid event, or that an inline projector refused."""


@rejected.command("list")
@filters
@limit_option
@json_option
def list_messages(limit: int, as_json: bool, **chosen: Any) -> None:
    """List rejected messages with their reasons, the oldest first."""
    messages = kept.select(checked_service(), Selection(**chosen), limit + 1)
    if as_json:
        print_json(messages[:limit])
    elif messages:
        columns = ("id", "rejected_at", "user_ids", "reason")
        print_table(columns, [[message[name] for name in columns] for message in messages[:limit]])
    else:
        click.echo("no rejected messages")
    say_if_cut(messages, limit)


@rejected.command()
@click.argument("message_id", metavar="ID", type=int)
@json_option
def show(message_id: int, as_json: bool) -> None:
    """Show a rejected message with its bytes."""
    (print_json if as_json else print_fields)(kept.show(checked_service(), message_id))


@rejected.command()
@targets
@json_option
def retry(everything: bool, as_json: bool, **chosen: Any) -> None:
    """Offer the messages to the journal again. Exits with 1 if any is still rejected."""
    counts = kept.retry(checked_service(), Selection(**chosen), everything)
    if as_json:
        print_json(counts)
    else:
        click.echo(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    if counts["rejected"]:
        raise click.exceptions.Exit(1)
