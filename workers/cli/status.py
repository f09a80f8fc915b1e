"""`projections status`, `wait` and `gaps`."""

from collections.abc import Iterator
from typing import Any

import click

from tasks import gaps as missing
from tasks.counting import counted
from tasks.service import Service
from tasks.status import ProjectorStatus, Status
from tasks.status import status as read_status
from tasks.waiting import wait_for_projectors
from workers.cli.connected import checked_service
from workers.cli.output import duration, json_option, limit_option, print_json, print_table, say_if_cut


class _Seconds(click.ParamType[float]):
    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not 0 <= (seconds := click.FLOAT.convert(value, param, ctx)) <= 10**9:  # NaN too.
            self.fail("must be from 0 to 1,000,000,000", param, ctx)
        return float(seconds)


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the journal's head and, for each projector, its pending events, its lag and what is parked."""
    found = read_status(checked_service())
    if as_json:
        return print_json(found)
    click.echo(f"journal head {found.head}\n")
    headings = ("projector", "kind", "version", "lanes", "state", "pending", "lag", "parked")
    print_table(headings, map(_row, found.projectors))
    if notes := list(_notes(found)):
        click.echo("\n" + "\n".join(notes))
    return None


def _row(one: ProjectorStatus) -> tuple[Any, ...]:
    pending = f"{'' if one.pending_exact else '~'}{one.pending_events}"
    state = one.state.replace("_", " ")
    return one.name, one.kind, one.version, one.lanes, state, pending, duration(one.lag_seconds), one.parked


def _notes(found: Status) -> Iterator[str]:
    if found.redis_problem:
        yield f"no worker can be woken: {found.redis_problem}"
    if unserved := [one.name for one in found.projectors if one.served is False]:
        yield f"no worker serves: {', '.join(unserved)}"
    for one in found.projectors:
        yield from (f"{one.name}: {note}" for note in _notes_on(one))
    if found.conflicts:
        yield f"{counted(found.conflicts, 'event')} reused an event_id with other content; see `projections dlq list`"


def _notes_on(one: ProjectorStatus) -> Iterator[str]:
    if one.shut_out:  # First, because the other advice fails until this is mended.
        yield one.shut_out
    if one.parked:
        yield f"{one.parked} parked, {one.parked - one.dead_letters} of them retrying; see `projections dlq list`"
    if one.state == "paused_at_cap":
        yield f"too many parked; mend the cause, `projections dlq retry --all`, `projections resume {one.name}`"
    if one.drift:
        yield "rows differ from the journal; see `projections verify`"
    for rebuild in one.rebuilds:
        left = "" if rebuild["seconds_left"] is None else f", about {duration(rebuild['seconds_left'])} left"
        yield f"rebuilding, {rebuild['chunks_done']} of {rebuild['chunks'] or '?'} chunks done{left}"


@click.command()
@click.option("--timeout", type=_Seconds(), metavar="S", help="Give up after this many seconds.")
def wait(timeout: float | None) -> None:
    """Wait until every projector has applied all that is in the journal now.

    If that takes an operator, because a user is parked, a projector is paused or no worker serves a queue, it says so
    and exits with 1.
    """
    wait_and_report(checked_service(), timeout)


def wait_and_report(service: Service, timeout: float | None = None) -> None:
    position = wait_for_projectors(service, timeout, lambda text: click.echo(f"waiting: {text}", err=True))
    click.echo(f"caught up to position {position}")


@click.command()
@click.option("--older-than", type=_Seconds(), default=0, metavar="S", help="Only gaps of this age.")
@limit_option
@json_option
def gaps(older_than: float, limit: int, as_json: bool) -> None:
    """List the versions of each aggregate that never arrived, the oldest gap first. A gap blocks nothing."""
    found = missing.oldest(checked_service().database, older_than, limit + 1)
    if as_json:
        print_json(found[:limit])
    elif found:
        rows = [
            (gap["aggregate_id"], gap["missing_from"], gap["missing_to"], duration(gap["age_seconds"])) for gap in found
        ]
        print_table(("aggregate", "from", "to", "age"), rows[:limit])
    else:
        click.echo("no gaps")
    say_if_cut(found, limit)
