"""`projections reactions`."""

from collections.abc import Sequence

import click

from models.quantities import duration
from tasks.db.arguments import checked_id, one_key
from tasks.reactions import deployment, status
from workers.cli.connected import checked_service
from workers.cli.output import (
    confirm,
    json_option,
    print_outcome,
    print_records,
    print_result,
    print_table,
    printable,
    yes_option,
)
from workers.cli.selection_options import key_option
from workers.outcomes.control import of_resend


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def reactions(context: click.Context, as_json: bool) -> None:
    """List, inspect, resend or retire reactions. With no command, it lists them.

    The commands `pause`, `resume` and `dlq` also take a reaction's name.
    """
    if context.invoked_subcommand is None:
        context.invoke(list_reactions, as_json=as_json)


@reactions.command("list")
@json_option
def list_reactions(as_json: bool) -> None:
    """List each reaction with its state, its waiting and failing work, and its next timer."""
    if not (found := status.status(service := checked_service())) or as_json:
        return print_result(found, "no reactions", as_json)
    print_reactions(found)
    for one in found:
        for finding in status.findings(service.timing, one):
            click.echo(printable(finding.text))


def print_reactions(found: Sequence[status.ReactionStatus]) -> None:
    headings = ("reaction", "kind", "table", "state", "waiting", "oldest", "failing", "dead", "sent", "next timer")
    print_table(headings, map(_row, found))


def _row(one: status.ReactionStatus) -> tuple[object, ...]:
    figures = one.waiting, duration(one.oldest_seconds), one.failing, one.dead_letters, one.totals["sent"]
    return one.name, one.kind, one.source, one.state.replace("_", " "), *figures, one.next_at


@reactions.command()
@click.argument("user", required=False)
@key_option
@json_option
def show(user: str | None, ordering_key: str | None, as_json: bool) -> None:
    """Show what reactions have sent for USER, and what is planned, held or failing, with the cause."""
    service = checked_service()
    ownerless = tuple(table.prefix for table in service.registry.tables if not table.is_owned)
    key = (
        ordering_key
        if ordering_key and not user and ordering_key.startswith(ownerless)
        else one_key(user, ordering_key)
    )
    found = [vars(one) for one in status.of_person(service, key)]
    print_records(found, "messages", as_json, ("reaction", "ordering_key", "name", "state", "at", "until", "error"))


@reactions.command()
@click.argument("mirror")
@json_option
def resend(mirror: str, as_json: bool) -> None:
    """Make MIRROR send every row again, as after its copy was lost. It deletes nothing from the copy."""
    print_outcome(deployment.resend(checked_service(), mirror), of_resend(mirror), as_json)


@reactions.command()
@click.argument("name")
@yes_option
@json_option
def retire(name: str, yes: bool, as_json: bool) -> None:
    """Remove the reaction NAME from the database, after it was taken out of the code.

    This drops its trigger, its waiting work and the record of what it has sent. The command asks first.
    """
    if not yes:
        confirm(f"Drop what {name!r} has yet to send, and its record of what it sent?")
    print_result(deployment.retire(checked_service(), checked_id("the name", name)), f"{name} is retired", as_json)
