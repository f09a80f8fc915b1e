"""`projections events void`, `events restore` and `merge`."""

from collections.abc import Callable

import click

from tasks.admin import correcting
from tasks.admin.stored_events import Filter
from tasks.runtime.plurals import counted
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
    lines += [f"{outcome.rejected:,} rejected:", *outcome.reasons] if outcome.rejected else []
    print_result(outcome, "\n".join(map(printable, lines)), as_json)
    raise click.exceptions.Exit(bool(outcome.rejected))


@click.command()
@click.argument("old")
@click.argument("new")
@_reason
@_yes
@json_option
def merge(old: str, new: str, reason: str | None, yes: bool, as_json: bool) -> None:
    """Make every event of the user OLD, earlier or later, count as the user NEW's. It cannot be undone."""
    service = checked_service()
    forecast = correcting.merge_forecast(service, old, new)
    into = repr(forecast["into_user_id"])
    if not yes and not forecast["done"]:
        moving = f"{counted(forecast['events'], 'event')} of {old!r}, and all their later ones"
        there = f"{into}, who has {forecast['events_there']:,}"
        click.confirm(f"Move {moving}, to {there}? This cannot be undone", abort=True, err=True)
    done = correcting.merge(service, old, new, reason)
    print_result(done, f"{old!r} is merged into {into}; {counted(done['events'], 'event')} moved", as_json)
