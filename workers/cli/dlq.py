"""`projections dlq` and `replay`."""

from typing import Any

import click

from tasks.journal.selection import Selection
from tasks.projection import dead_letters
from workers.cli.connected import checked_service
from workers.cli.output import (
    json_option,
    limit_option,
    print_fields,
    print_json,
    print_outcome,
    print_records,
    printable,
)
from workers.cli.selection_options import filters, key_option, targets
from workers.fleet import remote_commands
from workers.outcomes import repairs


@click.group()
def dlq() -> None:
    """List, show, retry or discard dead letters.

    A dead letter is an event that a projector failed on, an event that reuses an event_id, or work that a derived table
    or a reaction has given up on.
    """


@dlq.command("list")
@filters
@click.option(
    "--state",
    type=click.Choice([*dead_letters.STATES, "all"]),
    default="dead",
    show_default=True,
    help="Only dead letters in this state.",
)
@limit_option
@json_option
def list_letters(state: str, limit: int, as_json: bool, **chosen: Any) -> None:
    """List dead letters, the oldest first."""
    service, selection = checked_service(), Selection(**chosen)
    letters = dead_letters.select(service, selection, dead_letters.STATES if state == "all" else [state], limit + 1)
    columns = ("id", "state", "projector", "ordering_key", "event_id", "attempts", "last_failed_at", "error")
    print_records(letters, "dead letters", as_json, columns, limit)
    if state == "dead" and (retrying := dead_letters.select(service, selection, ["retrying"])):
        click.echo(f"{len(retrying)} more are still being retried; see them with --state retrying", err=True)


@dlq.command()
@click.argument("letter_id", metavar="ID", type=int)
@json_option
def show(letter_id: int, as_json: bool) -> None:
    """Show the dead letter ID with its event, error, traceback, attempts and times."""
    letter: dict[str, Any] = {**dead_letters.show(checked_service(), letter_id)}
    if as_json:
        return print_json(letter)
    traceback = letter.pop("traceback")
    print_fields(letter)
    return click.echo("\n".join(map(printable, ["", *traceback.split("\n")])).rstrip())


@dlq.command()
@targets
@json_option
def retry(everything: bool, as_json: bool, **chosen: Any) -> None:
    """Apply dead letters' events again, and then the events that wait behind them. No event counts twice.

    Choose the dead letters by ID, by filters, or with --all. A worker does the work, because workers have the deployed
    code and recover if an event crashes a process. The exit status is 1 if an event fails again.
    """
    checked_service()
    _report("resolved", remote_commands.retry_dead_letters(Selection(**chosen), everything), as_json)


@dlq.command()
@targets
@json_option
def discard(everything: bool, as_json: bool, **chosen: Any) -> None:
    """Make the projector skip dead letters' events permanently, in later rebuilds too.

    Choose the dead letters by ID, by filters, or with --all. A worker then applies the events that wait behind them.
    The exit status is 1 if one of those events fails.
    """
    checked_service()
    _report("discarded", remote_commands.discard_dead_letters(Selection(**chosen), everything), as_json)


def _report(wanted: repairs.Wanted, attempts: list[remote_commands.Attempt], as_json: bool) -> None:
    if attempts and not as_json:
        print_records(
            attempts, "dead letters", False, ("id", "projector", "ordering_key", "state", "rows_changed", "error")
        )
        click.echo()
    print_outcome(attempts, repairs.of_dead_letters(wanted, attempts), as_json)


@click.command()
@click.option("--user", "user_id", metavar="USER", help="Refold this user.")
@key_option
@click.option("--event", "event_id", metavar="EVENT_ID", help="Refold the ordering key of this event.")
@click.option("--dead-letter", "dead_letter_id", metavar="ID", type=int, help="Refold the key of this dead letter.")
@json_option
def replay(as_json: bool, **named: Any) -> None:
    """Refold one user or other ordering key on a worker, and release it if it is parked. No event counts twice.

    Give one of the options, or --event with --user or --key if several keys have that id. The exit status is 1 if a
    fold still fails.
    """
    given = {name: value for name, value in named.items() if value is not None}
    if len(given) != 1 and given.keys() not in ({"event_id", "user_id"}, {"event_id", "ordering_key"}):
        raise click.UsageError("give exactly one of --user, --key, --event and --dead-letter, or --event with its key")
    checked_service()
    result = remote_commands.run_one("replay", **given)
    print_outcome(result, repairs.of_replay(result), as_json)
