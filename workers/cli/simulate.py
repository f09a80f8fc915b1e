"""`projections simulate`."""

import sys
from datetime import UTC, date, datetime

import click
import msgspec

from tasks.db.errors import Problem
from workers.local import simulation

EARLIEST_DAY = date(1970, 1, 2)  # The vocabulary is created the day before, and events start in 1970.


@click.command()
@click.option(
    "--users",
    type=click.IntRange(1, 10**9),
    default=20,
    show_default=True,
    metavar="N",
    help="The number of learners, who are named usr_1, usr_2 and so on.",
)
@click.option(
    "--days",
    type=click.IntRange(min=1),
    default=30,
    show_default=True,
    metavar="N",
    help="The number of days of study.",
)
@click.option(
    "--seed",
    type=int,
    default=1,
    show_default=True,
    metavar="N",
    help="The random seed. The same options give the same events.",
)
@click.option(
    "--until", type=click.DateTime(["%Y-%m-%d"]), metavar="DATE", help="The last day of study, by default today in UTC."
)
def simulate(users: int, days: int, seed: int, until: datetime | None) -> None:
    """Write simulated learners' events to standard output, as JSON Lines.

    The learners live in several time zones and review by SM-2. A few events come late and a few come twice.
    No event is from the future, so a day that has not ended everywhere is written only up to now.
    """
    events = simulation.simulate(users, days, seed, _last_day(until, days))
    sys.stdout.buffer.writelines(msgspec.json.encode(event) + b"\n" for event in events)
    sys.stdout.buffer.flush()  # Inside the command, where click handles a broken pipe quietly.


def _last_day(until: datetime | None, days: int) -> date:
    today = datetime.now(UTC).date()
    last_day = until.date() if until else today
    if last_day > today:
        raise Problem(f"--until {last_day} is after today ({today} in UTC), and events from the future are rejected")
    if days > (last_day - EARLIEST_DAY).days + 1:
        raise Problem(f"--days {days} up to {last_day} would start before {EARLIEST_DAY}; use fewer days")
    return last_day
