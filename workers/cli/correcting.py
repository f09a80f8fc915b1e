"""`projections events void`, `events restore`, `merge` and `unmerge`."""

from collections.abc import Callable

import click

from models.quantities import counted
from tasks.operations import correcting, merging
from tasks.queries.event_filter import Filter
from workers.cli.connected import checked_service
from workers.cli.event_filters import event_filters
from workers.cli.output import confirm, json_option, print_outcome, print_warnings, shown, yes_option
from workers.outcomes import corrections, people

_reason_option = click.option(
    "--reason", metavar="TEXT", help="The reason, which the journal keeps with the correction."
)


def _command_on_events(function: Callable[..., None]) -> click.Command:
    ids = click.argument("event_ids", metavar="[EVENT_ID]...", nargs=-1)
    return click.command()(ids(event_filters(_reason_option(yes_option(json_option(function))))))


@_command_on_events
def void(chosen: Filter, reason: str | None, yes: bool, as_json: bool) -> None:
    """Void events, so that the read models are as if they had never been sent. The events stay in the journal.

    Choose the events by EVENT_ID, by filters, or both. The command shows the count and a sample, and asks. If several
    keys have an event with that id, add --user or --key. The exit status is 1 if any void is rejected or must wait.
    """
    _correct(chosen, reason, yes, as_json, "void")


@_command_on_events
@click.option("--as-sent", is_flag=True, help="Undo every void and amendment of the events, whoever made it.")
def restore(chosen: Filter, reason: str | None, as_sent: bool, yes: bool, as_json: bool) -> None:
    """Make voided events count again as they did before the void, with any amendment.

    Events are chosen as for `projections events void`, and the exit status is the same. A filter undoes only operators'
    voids; to undo a publisher's or a user's void, give the EVENT_ID.
    """
    _correct(chosen, reason, yes, as_json, "as_sent" if as_sent else "restore")


def _correct(chosen: Filter, reason: str | None, yes: bool, as_json: bool, how: correcting.How) -> None:
    service, verb = checked_service(), "Void" if how == "void" else "Restore"
    chosen = correcting.pinned(service, chosen)
    if not yes and (forecast := correcting.forecast(service, chosen, how)).events:
        for one in forecast.sample:
            click.echo(
                "  ".join(shown(one[name]) for name in ("event_id", "event_type", "ordering_key", "occurred_at")),
                err=True,
            )
        print_warnings(corrections.of_forecast(how, forecast))
        listed = len(forecast.sample)
        more = f", of which these are the first {listed}" if forecast.events > listed else ""
        confirm(f"{verb} {counted(forecast.events, 'event')}{more}?")
    done = correcting.correct(service, chosen, reason, how)
    print_outcome(done, corrections.of_correction(how, done), as_json)


@click.command()
@click.argument("old")
@click.argument("new")
@_reason_option
@yes_option
@json_option
def merge(old: str, new: str, reason: str | None, yes: bool, as_json: bool) -> None:
    """Make every event of the user OLD, past or future, count for the user NEW.

    The command shows how many events will move, warns of an id that looks mistyped, and asks. `projections unmerge`
    undoes a merge.
    """
    service = checked_service()
    forecast = merging.merge_forecast(service, old, new)
    into = repr(forecast["into_user_id"])
    if not yes and not forecast["done"]:
        moving = f"{counted(forecast['events'], 'event')} of {old!r}, and all their later ones"
        there = f"{into}, who has {forecast['events_there']:,}"
        print_warnings(people.of_merge(old, forecast))
        confirm(f"Move {moving}, to {there}?")
    done = merging.merge(service, old, new, reason)
    print_outcome(done, people.of_merge(old, done), as_json)


@click.command()
@click.argument("user")
@_reason_option
@yes_option
@json_option
def unmerge(user: str, reason: str | None, yes: bool, as_json: bool) -> None:
    """Void every merge of USER into another user, so that USER's events count for USER again.

    Users who were merged into USER stay merged with USER.
    """
    service = checked_service()
    if not yes:
        forecast = merging.unmerge_forecast(service, user)
        merges, owner = counted(forecast["merges"], "merge"), forecast["from_user_id"]
        voiding = f"voiding {merges} into {', '.join(map(repr, forecast['into_user_ids']))}"
        confirm(f"Take the events of {user!r} back from {owner!r}, by {voiding}?")
    done = merging.unmerge(service, user, reason)
    print_outcome(done, people.of_unmerge(user, done), as_json)
