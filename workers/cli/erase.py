"""`projections erase` and `readmit`."""

import click

from models.quantities import counted
from tasks.db.arguments import checked_time, named, one_key
from tasks.operations import erasure, inactivity, mass_erasure, membership, readmission
from tasks.queries import groups
from tasks.runtime.service import Service
from workers.cli.connected import checked_service
from workers.cli.output import confirm, json_option, print_note, print_outcome, shown, yes_option
from workers.cli.selection_options import key_option
from workers.outcomes.people import of_erasure, of_readmission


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
    help="With --inactive-days, date every event by when it occurred, however late it arrived.",
)
@yes_option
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
    """Permanently remove all that is held on USER, and drop their later events.

    In place of USER, give --key, --group or --inactive-days. The command asks first. The exit status is 0 only once the
    data is gone. Otherwise the command says what is pending, the workers continue with that, and you can run it again
    to check.
    """
    if sum(one is not None for one in (user or ordering_key, group, days)) > 1 or (trust_clocks and days is None):
        raise click.UsageError("give one of USER, --key, --group and --inactive-days; --trust-clocks is for the last")
    service = checked_service()
    result: erasure.Erasure
    if group is not None:
        result = _erase_group(service, str(groups.claim_of(service, group)), yes)
    elif days is not None:
        result = _erase_inactive(service, days, trust_clocks, yes)
    else:
        result = _erase_one(service, one_key(user, ordering_key), yes)
    print_outcome(result, of_erasure(result), as_json)


def _erase_one(service: Service, key: str, yes: bool) -> erasure.Erasure:
    if not yes:
        if unknown := erasure.why_unknown(service, key):
            click.echo(f"warning: {unknown}; check the id", err=True)
        confirm(f"Erase {named(key)} for good, and drop all their later events?")
    return erasure.erase(service, key)


def _erase_group(service: Service, group: str, yes: bool) -> erasure.Erasure:
    people = membership.current(service, group)
    _print_count(service, group, f"{group} has {counted(len(people), 'member')}")
    if people and not yes:
        confirm("Erase them for good, and drop all their later events?")
    return mass_erasure.of_group(service, group, people)


def _erase_inactive(service: Service, days: float, trust_clocks: bool, yes: bool) -> erasure.Erasure:
    search = inactivity.Search(service, inactivity.cutoff(service, days), trust_clocks)
    people = search.all()
    _print_count(
        service, inactivity.INACTIVITY, f"{counted(len(people), 'user')} had no event since {shown(search.cutoff)}"
    )
    for spared, why in (
        (search.late, "whose old events arrived since then, as from a wrong clock; see --trust-clocks"),
        (search.unreadable, "with events that cannot be read; see `projections verify`"),
    ):
        if spared:
            click.echo(f"not counted: {counted(len(spared), 'user')} {why}", err=True)
    if people and not yes:
        confirm("Erase all that is held on them? They may come back with new events.")
    return mass_erasure.of_inactive(search, people, days)


def _print_count(service: Service, part_of: str, count: str) -> None:
    if begun := mass_erasure.begun(service, part_of):
        count += f"; the erasure of {begun:,} more has begun, and is not complete"
    print_note(count)


@click.command()
@click.argument("user", required=False)
@key_option
@click.option("--since", metavar="TIME", help="The time of an earlier readmission, to repeat it after a restore.")
@json_option
def readmit(user: str | None, ordering_key: str | None, since: str | None, as_json: bool) -> None:
    """Accept the events of the erased USER that occur from now on. Earlier events are still dropped."""
    service, key = checked_service(), one_key(user, ordering_key)
    start = None if since is None else checked_time(service.settings.calendar, "--since", since)
    result = readmission.readmit(service, key, start)
    print_outcome(result, of_readmission(result), as_json)
