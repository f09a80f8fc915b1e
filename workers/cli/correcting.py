"""`projections events void`, `events restore`, `merge` and `unmerge`."""

from collections.abc import Callable

import click

from models.plurals import counted
from tasks.operations import correcting, merging
from tasks.queries.event_filter import Filter
from workers.cli.connected import checked_service
from workers.cli.event_filters import event_filters
from workers.cli.output import json_option, print_result, printable, shown

_reason = click.option("--reason", metavar="TEXT", help="Why; it is kept in the journal with the correction.")
_yes = click.option("--yes", is_flag=True, help="Do not ask first.")


def _of_events(function: Callable[..., None]) -> click.Command:
    ids = click.argument("event_ids", metavar="[EVENT_ID]...", nargs=-1)
    return click.command()(ids(event_filters(_reason(_yes(json_option(function))))))


@_of_events
def void(chosen: Filter, reason: str | None, yes: bool, as_json: bool) -> None:
    """Make the read models as if these events had never been sent. They stay in the journal."""
    _correct(chosen, reason, yes, as_json, restore=False)


@_of_events
def restore(chosen: Filter, reason: str | None, yes: bool, as_json: bool) -> None:
    """Make voided or amended events count again as they were first sent."""
    _correct(chosen, reason, yes, as_json, restore=True)


def _correct(chosen: Filter, reason: str | None, yes: bool, as_json: bool, *, restore: bool) -> None:
    service, verb = checked_service(), "restore" if restore else "void"
    chosen = correcting.pinned(service, chosen)
    if not yes and (forecast := correcting.forecast(service, chosen, restore=restore)).events:
        for one in forecast.sample:
            click.echo(
                "  ".join(shown(one[name]) for name in ("event_id", "event_type", "ordering_key", "occurred_at")),
                err=True,
            )
        more = f", of which these are the first {len(forecast.sample)}" * (forecast.events > len(forecast.sample))
        click.confirm(f"{verb.capitalize()} {counted(forecast.events, 'event')}{more}?", abort=True, err=True)
    outcome = correcting.correct(service, chosen, reason, restore=restore)
    lines = [f"{'restored' if restore else 'voided'} {counted(outcome.corrected, 'event')}"]
    left = {"rejected": outcome.rejected, "must wait, so run this again later": outcome.waiting}
    lines += [f"{count:,} {fate}:" for fate, count in left.items() if count] + outcome.reasons
    print_result(outcome, "\n".join(map(printable, lines)), as_json)
    raise click.exceptions.Exit(any(left.values()))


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
        click.confirm(f"Move {moving}, to {there}?", abort=True, err=True)
    done = merging.merge(service, old, new, reason)
    print_result(done, f"{old!r} is merged into {into}; {counted(done['events'], 'event')} moved", as_json)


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
    voided = counted(done["merges"], "merge")
    print_result(done, f"{user!r} is no longer merged into {done['from_user_id']!r}; voided {voided}", as_json)
