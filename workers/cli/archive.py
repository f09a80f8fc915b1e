"""`projections archive`."""

import click

from models.quantities import counted
from tasks.operations import archiving
from workers.cli.connected import checked_service
from workers.cli.output import json_option, print_result


@click.command()
@click.option("--days", type=float, required=True, metavar="N", help="Archive the events received over N days ago.")
@json_option
def archive(days: float, as_json: bool) -> None:
    """Move old events into compressed segments, and free their disk space.

    Archived events still count everywhere, and appends continue meanwhile.
    """
    if not 0 <= days <= 36_500:
        raise click.BadParameter("must be from 0 to 36,500", param_hint="--days")
    done = archiving.archive(checked_service(), days)
    sizes = f"the journal took {done.bytes_before / 1e6:,.1f} MB, and now takes {done.bytes_after / 1e6:,.1f} MB"
    print_result(done, f"archived {counted(done.events, 'event')}, through position {done.through}; {sizes}", as_json)
