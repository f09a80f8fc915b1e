"""`projections reactions`."""

from collections.abc import Sequence

import click

from models.plurals import duration
from tasks.db.arguments import checked_id, one_key
from tasks.reactions import deployment, status
from workers.cli.connected import checked_service
from workers.cli.output import json_option, print_outcome, print_records, print_result, print_table, printable
from workers.cli.selection_options import key_option
from workers.outcomes.control import of_resend


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def reactions(context: click.Context, as_json: bool) -> None:
    """Mirrors and messages. With no command, it lists them. `pause`, `resume` and `dlq` take their names too."""
    if context.invoked_subcommand is None:
        context.invoke(list_reactions, as_json=as_json)


@reactions.command("list")
@json_option
def list_reactions(as_json: bool) -> None:
    """List the reactions, with what waits and what fails."""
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
    """Show what was sent for a user or key, and what is planned or failing, with the error."""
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
    """Make a mirror send every row again, as after its copy was lost."""
    print_outcome(deployment.resend(checked_service(), mirror), of_resend(mirror), as_json)


@reactions.command()
@click.argument("name")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
def retire(name: str, yes: bool, as_json: bool) -> None:
    """Remove a reaction that is no longer declared, with its trigger, what waits and the record of what it sent."""
    if not yes:
        click.confirm(f"Drop what {name!r} has yet to send, and its record of what it sent?", abort=True, err=True)
    print_result(deployment.retire(checked_service(), checked_id("the name", name)), f"{name} is retired", as_json)
