"""`projections events redact`."""

import click

from tasks.operations import correcting, redaction
from tasks.queries.event_filter import Filter
from workers.cli.connected import checked_service
from workers.cli.event_filters import event_filters
from workers.cli.output import confirm, json_option, print_outcome, print_warnings, yes_option
from workers.outcomes.corrections import extent, of_redaction, of_redaction_forecast


@click.command()
@click.argument("event_ids", metavar="[EVENT_ID]...", nargs=-1)
@click.option(
    "--field", "names", metavar="NAME", multiple=True, required=True, help="The field to remove. May be repeated."
)
@event_filters
@yes_option
@json_option
def redact(chosen: Filter, names: tuple[str, ...], yes: bool, as_json: bool) -> None:
    """Permanently remove a field from stored events, and from their amendments, dead letters, rows and copies.

    Choose the events by EVENT_ID, by filters, or both. The command shows the count and asks. The exit status is 0 only
    once the field is gone. Otherwise the command says what is left, the workers continue with that, and you can run it
    again to check.
    """
    service, fields = checked_service(), ", ".join(map(repr, names))
    chosen = correcting.pinned(service, chosen)
    if not yes and ((forecast := redaction.forecast(service, chosen, names)).events or forecast.messages):
        print_warnings(of_redaction_forecast(names, forecast))
        confirm(f"Remove {fields} for good from {extent(forecast)}?")
    done = redaction.redact(service, chosen, names)
    print_outcome(done, of_redaction(names, done), as_json)
