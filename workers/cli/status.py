"""`projections status`, `wait` and `gaps`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import click

from models.quantities import counted, duration
from tasks.db.errors import Busy
from tasks.derived import status as derived
from tasks.inbox.extension import Inbox
from tasks.monitoring import locks, queues, upkeep
from tasks.queries import gaps as missing
from tasks.queries.status import ProjectorStatus, Status, list_totals
from tasks.queries.status import status as read_status
from tasks.queries.waits import wait_for_projectors
from tasks.reactions import status as reactions
from tasks.runtime.service import Service
from workers import bootstrap
from workers.cli.connected import checked_service
from workers.cli.output import json_option, limit_option, print_json, print_records, print_table, printable
from workers.cli.reactions import print_reactions

_LISTS = {
    "rejected": ("rejected message", "rejected list"),
    "gaps": ("gap", "gaps"),
    "notices": ("notice", "notices list"),
}


class _Seconds(click.ParamType):  # type: ignore[type-arg]  # Older versions of click take no argument here.
    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not 0 <= (seconds := click.FLOAT.convert(value, param, ctx)) <= 10**9:  # FloatRange accepts NaN.
            self.fail("must be from 0 to 1,000,000,000", param, ctx)
        return float(seconds)


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the journal's head, the state and lag of each projector, derived table and reaction, and any problems.

    The count of pending events is exact up to 20,000 positions behind the head. Beyond that it is an estimate, marked
    with ~. The exit status is 0 even if there are problems.
    """
    held_locks = [one.text for one in locks.report(bootstrap.service()).findings]
    try:
        totals = list_totals(service := checked_service())
        found, reacting = read_status(service), reactions.status(service)
        derived_tables, erasures = derived.status(service), [one.text for one in upkeep.erasures(service).findings]
        inbox = [one.text for one in service.extension(Inbox).report(service).findings]
    except Busy as busy:
        raise Busy("; ".join([str(busy), *held_locks])) from None
    stuck = [] if found.redis_problem else queues.status_lines(service)
    if as_json:
        more = {
            "locks": held_locks,
            "derived": derived_tables,
            "reactions": reacting,
            "erasures": erasures,
            "queues": stuck,
        }
        return print_json(asdict(found) | more | {"inbox": inbox, "totals": totals})
    click.echo(f"journal head {found.head}\n")
    headings = ("projector", "kind", "version", "lanes", "state", "pending", "lag", "parked")
    print_table(headings, map(_row, found.projectors))
    if derived_tables:
        click.echo()
        print_table(
            ("derived table", "source", "version", "state", "waiting", "lag", "dead"), map(_derived_row, derived_tables)
        )
    if reacting:
        click.echo()
        print_reactions(reacting)
    of_derived = [finding.text for one in derived_tables for finding in derived.findings(service.timing, one)]
    of_reactions = [finding.text for one in reacting for finding in reactions.findings(service.timing, one)]
    listed = [
        f"{counted(totals[name], noun)}; see `projections {to}`" for name, (noun, to) in _LISTS.items() if totals[name]
    ]
    if notes := [*held_locks, *stuck, *inbox, *_notes(service, found), *of_derived, *of_reactions, *erasures, *listed]:
        click.echo("\n" + "\n".join(map(printable, notes)))
    return None


def _row(one: ProjectorStatus) -> tuple[Any, ...]:
    pending = f"{'' if one.pending_exact else '~'}{one.pending_events}"
    state = one.state.replace("_", " ")
    return one.name, one.kind, one.version, one.lanes, state, pending, duration(one.lag_seconds), one.parked


def _derived_row(one: derived.DerivedStatus) -> tuple[Any, ...]:
    state = one.state.replace("_", " ")
    return one.name, one.source, one.version, state, one.waiting, duration(one.oldest_seconds), one.dead_letters


def _notes(service: Service, found: Status) -> Iterator[str]:
    if found.redis_problem:
        yield f"no worker can be woken: {found.redis_problem}"
    names = [] if found.redis_problem else list(service.registry.derived)
    served = service.heartbeats.served(names) if names else set()
    unserved = [one.name for one in found.projectors if one.served is False]
    if unserved := unserved + [name for name in names if name not in served]:
        yield f"no worker serves: {', '.join(unserved)}"
    for one in found.projectors:
        yield from (f"{one.name}: {note}" for note in _notes_on(one))
    yield from (one.text for one in found.findings(service.registry.event_types))


def _notes_on(one: ProjectorStatus) -> Iterator[str]:
    if one.shut_out:  # First, because the other advice fails until this is fixed.
        yield one.shut_out
    if one.parked:
        yield f"{one.parked} parked, {one.parked - one.dead_letters} of them retrying; see `projections dlq list`"
        yield from (f"parked by: {cause}" for cause in one.parked_causes)
    if one.state == "paused_at_cap":
        yield "too many parked; fix the cause and run `projections dlq retry --all`, and it resumes"
    yield from one.troubles
    if one.unfilled:
        yield one.unfilled
    if one.rebuild_owed and not any(rebuild["whole"] for rebuild in one.rebuilds):
        yield f"a rebuild is owed, because {one.rebuild_owed}; run `projections rebuild {one.name}`"
    if one.drift:
        yield "rows differed from the journal; `projections verify` lists them, and with --repair clears this"
    for rebuild in one.rebuilds:
        left = "" if rebuild["seconds_left"] is None else f", about {duration(rebuild['seconds_left'])} left"
        yield f"rebuilding, {rebuild['chunks_done']} of {rebuild['chunks'] or '?'} chunks done{left}"


@click.command()
@click.option("--timeout", type=_Seconds(), metavar="S", help="Give up after S seconds.")
def wait(timeout: float | None) -> None:
    """Wait until every projector and derived table has applied all that is in the inbox and the journal now.

    If a key is parked, a projector is paused or no worker serves a queue, waiting cannot help. The command then names
    the cause and exits with 1, as it does at the timeout.
    """
    wait_and_report(checked_service(), timeout)


def wait_and_report(service: Service, timeout: float | None = None, *, with_inbox: bool = True) -> None:
    position = wait_for_projectors(
        service, timeout, lambda text: click.echo(f"waiting: {text}", err=True), with_inbox=with_inbox
    )
    click.echo(f"caught up to position {position}")


@click.command()
@click.option(
    "--older-than", type=_Seconds(), default=0, metavar="S", help="Only gaps that are at least S seconds old."
)
@limit_option
@json_option
def gaps(older_than: float, limit: int, as_json: bool) -> None:
    """List the aggregate versions that have not arrived, the oldest gap first. A gap blocks nothing.

    Each gap has its age, its ordering key, and the rejected messages that would have filled it.
    """
    found = missing.oldest(checked_service(), older_than, limit + 1)
    print_records(found if as_json else list(map(_gap_row, found)), "gaps", as_json, limit=limit)


def _gap_row(gap: missing.Gap) -> dict[str, Any]:
    run = {"aggregate": gap["aggregate_id"], "from": gap["missing_from"], "to": gap["missing_to"]}
    return run | {"age": duration(gap["age_seconds"]), "key": gap["ordering_key"], "rejected": gap["rejected_ids"]}
