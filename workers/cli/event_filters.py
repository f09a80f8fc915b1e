"""The options by which commands choose stored events."""

from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

import click

from tasks.db.arguments import MAX_SERIAL
from tasks.queries.event_filter import Filter
from workers import bootstrap
from workers.cli.selection_options import key_option

POSITION = click.IntRange(0, MAX_SERIAL)
since_option = click.option(
    "--since",
    metavar="TIME",
    help="Only events that occurred at or after TIME, which is a time with an offset or a date. "
    "A date means the start of that study day in each event's own zone.",
)
until_option = click.option("--until", metavar="TIME", help="Only events that occurred before TIME.")
item_option = click.option("--item", "item_id", metavar="ITEM", help="Only events that name this item.")
_OPTIONS = (
    click.option("--user", "user_id", metavar="USER", help="Only this user's events."),
    key_option,
    click.option("--type", "event_type", metavar="TYPE", help="Only events of this type."),
    item_option,
    click.option("--from-position", type=POSITION, metavar="N", help="Only events at or after position N."),
    click.option("--to-position", type=POSITION, metavar="N", help="Only events at or before position N."),
    since_option,
    until_option,
    click.option(
        "--received-since",
        metavar="TIME",
        help="Only events that arrived at or after TIME. A date is read in STUDY_TIMEZONE.",
    ),
    click.option("--received-until", metavar="TIME", help="Only events that arrived before TIME."),
)


def event_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Add the filter options to a command, which receives them as one `Filter` named `chosen`."""

    @wraps(command)
    def with_filter(**named: Any) -> None:
        parts = {name: named.pop(name) for name in (*Filter.__dataclass_fields__, "user_id") if name in named}
        command(chosen=Filter.of(bootstrap.service().settings.calendar, **parts), **named)

    return reduce(lambda inner, option: option(inner), reversed(_OPTIONS), with_filter)
