"""`projections erase` and `readmit`."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from models.plurals import counted
from tasks.db.arguments import checked_time, named, one_key
from tasks.operations import erasure, inactivity, mass_erasure, membership, readmission
from tasks.queries import groups
from tasks.runtime.service import Service
from workers.cli.connected import checked_service
from workers.cli.output import json_option, print_result, printable, shown
from workers.cli.selection_options import key_option

_MOST_NAMED = 10


@click.command()
@click.argument("user", required=False)
@key_option
@click.option("--group", metavar="NAME:ID", help="Erase every member of this group, such as school:s2.")
@click.option(
    "--inactive-days",
    "days",
    type=float,
    metavar="N",
    help="Erase everyone who has had no event for N days. They may come back with new events.",
)
@click.option(
    "--trust-clocks",
    is_flag=True,
    help="With --inactive-days, count every event from when it occurred, as for an import, however late it arrived.",
)
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
def erase(
    user: str | None,
    ordering_key: str | None,
    group: str | None,
    days: float | None,
    trust_clocks: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Remove all that is held on a user, and drop their later events. Or do that for a group, or for inactive people.

    It exits with 0 only once they are gone. Otherwise it says what is pending; the workers go on with that, and
    running this again says whether they are done.
    """
    if sum(one is not None for one in (user or ordering_key, group, days)) > 1 or (trust_clocks and days is None):
        raise click.UsageError("give one of USER, --key, --group and --inactive-days; --trust-clocks is for the last")
    service = checked_service()
    result: erasure.Erasure
    if group is not None:
        result = _of_group(service, str(groups.claim_of(service, group)), yes)
    elif days is not None:
        result = _of_inactive(service, days, trust_clocks, yes)
    else:
        result = _of_one(service, one_key(user, ordering_key), yes)
    print_result(result, "\n".join(map(printable, _lines(result))), as_json)
    if "pending" in result:
        raise SystemExit(1)


def _of_one(service: Service, key: str, yes: bool) -> erasure.Erasure:
    if not yes:
        if unknown := erasure.why_unknown(service, key):
            click.echo(f"warning: {unknown}; check the id", err=True)
        click.confirm(f"Erase {named(key)} for good, and drop all their later events?", abort=True, err=True)
    return erasure.erase(service, key)


def _of_group(service: Service, group: str, yes: bool) -> erasure.Erasure:
    people = membership.current(service, group)
    _tell(service, group, f"{group} has {counted(len(people), 'member')}")
    if people and not yes:
        click.confirm("Erase them for good, and drop all their later events?", abort=True, err=True)
    return mass_erasure.of_group(service, group, people)


def _of_inactive(service: Service, days: float, trust_clocks: bool, yes: bool) -> erasure.Erasure:
    search = inactivity.Search(service, inactivity.cutoff(service, days), trust_clocks)
    people = search.all()
    _tell(service, inactivity.INACTIVITY, f"{counted(len(people), 'user')} had no event since {shown(search.cutoff)}")
    for spared, why in (
        (search.late, "whose old events arrived since then, as from a wrong clock; see --trust-clocks"),
        (search.unreadable, "with events that cannot be read; see `projections verify`"),
    ):
        if spared:
            click.echo(f"not counted: {counted(len(spared), 'user')} {why}", err=True)
    if people and not yes:
        click.confirm("Erase all that is held on them? They may come back with new events.", abort=True, err=True)
    return mass_erasure.of_inactive(search, people, days)


def _tell(service: Service, part_of: str, count: str) -> None:
    if begun := mass_erasure.begun(service, part_of):
        count += f"; the erasure of {begun:,} more has begun, and is not complete"
    click.echo(printable(count), err=True)


def _lines(result: Mapping[str, Any]) -> Iterator[str]:
    numbers = {what: n for what, n in result.items() if isinstance(n, int) and (n or what != "resumed")}
    counts = ", ".join(f"{what.replace('_', ' ')} {n:,}" for what, n in numbers.items())
    if "pending" in result:
        yield f"not erased yet; {'' if 'people' in result else 'removed '}so far: {counts}"
    else:
        yield "nobody to erase" if result.get("people") == result.get("resumed") == 0 else f"erased: {counts}"
    yield from (f"pending: {cause}" for cause in result.get("pending", ()))
    if left := result.get("unfinished"):
        yield f"unfinished: {', '.join(left[:_MOST_NAMED])}" + (", and more" if len(left) > _MOST_NAMED else "")
    yield from (f"warning: {warning}" for warning in result.get("warnings", ()))


@click.command()
@click.argument("user", required=False)
@key_option
@click.option("--since", metavar="TIME", help="The time of an earlier readmission, to repeat it after a restore.")
@json_option
def readmit(user: str | None, ordering_key: str | None, since: str | None, as_json: bool) -> None:
    """Accept an erased user's events that occur from now on. Earlier ones are still dropped."""
    service, key = checked_service(), one_key(user, ordering_key)
    start = None if since is None else checked_time(service.settings.calendar, "--since", since)
    result = readmission.readmit(service, key, start)
    done = "readmitted" if result["changed"] else "readmitted already"
    print_result(result, f"{done}: events that occur from {result['since'].isoformat()} on are accepted", as_json)
