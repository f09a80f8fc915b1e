"""`projections events void`, `events restore`, `merge` and `unmerge`."""

from collections.abc import Callable

import click

from models.plurals import counted
from tasks.operations import correcting, merging
from tasks.queries.event_filter import Filter
from workers.cli.connected import checked_service
from workers.cli.event_filters import event_filters
from workers.cli.output import json_option, print_outcome, print_warnings, shown
from workers.outcomes import corrections, people

_reason = click.option("--reason", metavar="TEXT", help="Why; it is kept in the journal with the correction.")
_yes = click.option("--yes", is_flag=True, help="Do not ask first.")


def _of_events(function: Callable[..., None]) -> click.Command:
    ids = click.argument("event_ids", metavar="[EVENT_ID]...", nargs=-1)
    return click.command()(ids(event_filters(_reason(_yes(json_option(function))))))


@_of_events
def void(chosen: Filter, reason: str | None, yes: bool, as_json: bool) -> None:
    """Make the read models as if these events had never been sent. They stay in the journal."""
    _correct(chosen, reason, yes, as_json, "void")


@_of_events
@click.option("--as-sent", is_flag=True, help="Take back every void and amendment, whoever made it.")
def restore(chosen: Filter, reason: str | None, as_sent: bool, yes: bool, as_json: bool) -> None:
    """Make voided events count again as they did before the void.

    A filter takes back only operators' voids. To take back a publisher's or a user's, name the event.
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
        more = f", of which these are the first {len(forecast.sample)}" * (forecast.events > len(forecast.sample))
        click.confirm(f"{verb} {counted(forecast.events, 'event')}{more}?", abort=True, err=True)
    done = correcting.correct(service, chosen, reason, how)
    print_outcome(done, corrections.of_correction(how, done), as_json)


@click.command()
@click.argument("old")
@click.argument("new")
@_reason
@_yes
@json_option
def merge(old: str, new: str, reason: str | None, yes: bool, as_json: bool) -> None:
    """Make every event of the user OLD, earlier or later, count as the user NEW's. `unmerge` undoes it."""
    service = checked_service()
    forecast = merging.merge_forecast(service, old, new)
    into = repr(forecast["into_user_id"])
    if not yes and not forecast["done"]:
        moving = f"{counted(forecast['events'], 'event')} of {old!r}, and all their later ones"
        there = f"{into}, who has {forecast['events_there']:,}"
        print_warnings(people.of_merge(old, forecast))
        click.confirm(f"Move {moving}, to {there}?", abort=True, err=True)
    done = merging.merge(service, old, new, reason)
    print_outcome(done, people.of_merge(old, done), as_json)


@click.command()
@click.argument("user")
@_reason
@_yes
@json_option
def unmerge(user: str, reason: str | None, yes: bool, as_json: bool) -> None:
    """Void the merges of USER, so that their events count as their own again."""
    service = checked_service()
    if not yes:
        forecast = merging.unmerge_forecast(service, user)
        merges, owner = counted(forecast["merges"], "merge"), forecast["from_user_id"]
        voiding = f"voiding {merges} into {', '.join(map(repr, forecast['into_user_ids']))}"
        click.confirm(f"Take the events of {user!r} back from {owner!r}, by {voiding}?", abort=True, err=True)
    done = merging.unmerge(service, user, reason)
    print_outcome(done, people.of_unmerge(user, done), as_json)
