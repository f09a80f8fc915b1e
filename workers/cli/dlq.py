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
    """Dead letters: events that a projector failed on or that reuse an event_id, and messages that were refused."""


@dlq.command("list")
@filters
@click.option("--state", type=click.Choice([*dead_letters.STATES, "all"]), default="dead", show_default=True)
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
    """Show a dead letter with its event and traceback."""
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
    """Apply the events, and their keys' later events, exactly once. Exits with 1 if any fails again."""
    checked_service()
    _report("resolved", remote_commands.retry_dead_letters(Selection(**chosen), everything), as_json)


@dlq.command()
@targets
@json_option
def discard(everything: bool, as_json: bool, **chosen: Any) -> None:
    """Make the projector skip the events permanently, and apply their keys' later events."""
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
@click.option("--user", "user_id", metavar="USER")
@key_option
@click.option("--event", "event_id", metavar="EVENT_ID")
@click.option("--dead-letter", "dead_letter_id", metavar="ID", type=int)
@json_option
def replay(as_json: bool, **named: Any) -> None:
    """Refold one user or key from the journal and release it if it is parked. No event is applied twice."""
    given = {name: value for name, value in named.items() if value is not None}
    if len(given) != 1 and given.keys() not in ({"event_id", "user_id"}, {"event_id", "ordering_key"}):
        raise click.UsageError("give exactly one of --user, --key, --event and --dead-letter, or --event with its key")
    checked_service()
    result = remote_commands.run_one("replay", **given)
    print_outcome(result, repairs.of_replay(result), as_json)
