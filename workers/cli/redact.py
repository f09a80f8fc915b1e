"""`projections events redact`."""

from collections import Counter

import click

from models.plurals import counted
from tasks.operations import correcting, redaction
from tasks.queries.event_filter import Filter
from workers.cli.connected import checked_service
from workers.cli.event_filters import event_filters
from workers.cli.output import json_option, print_result, printable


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
        click.confirm(f"Remove {fields} for good from {_counts(forecast)}?", abort=True, err=True)
    outcome = redaction.redact(service, chosen, names)
    found = outcome.events or outcome.messages
    lines = [
        f"removed {fields} from {_counts(outcome)}" if found else f"no chosen event that can be redacted has {fields}"
    ]
    first = {cause: position for position, cause in sorted(outcome.failed.items(), reverse=True)}
    for cause, count in Counter(outcome.failed.values()).most_common(10):
        lines.append(f"not redacted: {counted(count, 'event')}, the first at position {first[cause]}: {cause}")
    lines += (f"pending: {cause}" for cause in outcome.pending)
    print_result(outcome, "\n".join(map(printable, lines)), as_json)
    raise click.exceptions.Exit(bool(outcome.failed or outcome.pending))


def _counts(outcome: redaction.Outcome) -> str:
    others = f", and {outcome.messages:,} of the conflicts and rejected messages" if outcome.messages else ""
    return counted(outcome.events, "event") + others
