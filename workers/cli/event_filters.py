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
_TIME = "A time with an offset, or a date, which means the start of that study day in"
since_option = click.option("--since", metavar="TIME", help=f"Occurred at or after. {_TIME} each event's own zone.")
until_option = click.option("--until", metavar="TIME", help="Occurred before, so a date itself is left out.")
item_option = click.option("--item", "item_id", metavar="ITEM", help="Only events that name this item.")
_OPTIONS = (
    click.option("--user", "user_id", metavar="USER"),
    key_option,
    click.option("--type", "event_type", metavar="TYPE"),
    item_option,
    click.option("--from-position", type=POSITION, metavar="N", help="At or after this position."),
    click.option("--to-position", type=POSITION, metavar="N", help="At or before this position."),
    since_option,
    until_option,
    click.option("--received-since", metavar="TIME", help=f"Arrived at or after. {_TIME} STUDY_TIMEZONE."),
    click.option("--received-until", metavar="TIME", help="Arrived before."),
)


def event_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and hands the command one `Filter` as `chosen`."""

    @wraps(command)
    def with_filter(**named: Any) -> None:
        parts = {name: named.pop(name) for name in (*Filter.__dataclass_fields__, "user_id") if name in named}
        command(chosen=Filter.of(bootstrap.service().settings.calendar, **parts), **named)

    return reduce(lambda inner, option: option(inner), reversed(_OPTIONS), with_filter)
