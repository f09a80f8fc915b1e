"""`projections events redact`."""

import click

from tasks.operations import correcting, redaction
from tasks.queries.event_filter import Filter
from workers.cli.connected import checked_service
from workers.cli.event_filters import event_filters
from workers.cli.output import json_option, print_outcome, print_warnings
from workers.outcomes.corrections import extent, of_redaction, of_redaction_forecast


@click.command()
@click.argument("event_ids", metavar="[EVENT_ID]...", nargs=-1)
@click.option("--field", "names", metavar="NAME", multiple=True, required=True, help="It may be repeated.")
@event_filters
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
def redact(chosen: Filter, names: tuple[str, ...], yes: bool, as_json: bool) -> None:
    """Remove a field from stored events for good, and from their amendments, dead letters, rows and copies.

    It exits with 0 only once the field is gone. Otherwise it says what is left; the workers go on with that, and
    running this again says whether they are done.
    """
    service, fields = checked_service(), ", ".join(map(repr, names))
    chosen = correcting.pinned(service, chosen)
    if not yes and ((forecast := redaction.forecast(service, chosen, names)).events or forecast.messages):
        print_warnings(of_redaction_forecast(names, forecast))
        click.confirm(f"Remove {fields} for good from {extent(forecast)}?", abort=True, err=True)
    done = redaction.redact(service, chosen, names)
    print_outcome(done, of_redaction(names, done), as_json)
