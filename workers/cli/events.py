"""`projections events`."""

import secrets
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import click

from models.events.anonymous import Anonymiser
from models.quantities import counted
from tasks.audit import actions
from tasks.db.arguments import checked_id, key_of
from tasks.db.errors import NotFound, Problem
from tasks.ingest.notices import described
from tasks.operations import exporting
from tasks.operations import reread as rereading
from tasks.queries import event_types, stored_events
from tasks.queries.event_filter import Filter
from workers.cli import correcting, redact
from workers.cli.connected import checked_service
from workers.cli.event_filters import POSITION, event_filters
from workers.cli.output import (
    confirm,
    json_option,
    limit_option,
    print_fields,
    print_json,
    print_note,
    print_records,
    print_table,
    printable,
    shown_change,
    yes_option,
)
from workers.cli.selection_options import key_option


@click.group()
def events() -> None:
    """Inspect, export and correct the events in the journal.

    Filters match an event as it was first sent. Without a user, a key or positions, they read the whole journal.
    """


events.add_command(correcting.void)
events.add_command(correcting.restore)
events.add_command(redact.redact)


@events.command("list")
@event_filters
@limit_option
@json_option
def list_events(chosen: Filter, limit: int, as_json: bool) -> None:
    """List events in the journal's order, and print the option for the next page.

    The exit status is 1 if events were left out because an archive segment is damaged.
    """
    service, damaged = checked_service(), dict[int, str]()
    pages = stored_events.pages(service, service.database, chosen, damaged.__setitem__)
    found = list(islice(chain.from_iterable(pages), limit + 1))
    print_records([stored_events.summary(service, one) for one in found[:limit]], "events", as_json)
    if found[limit:]:
        click.echo(f"there are more; add --from-position {found[limit][0].position}", err=True)
    _exit_if_damaged(Counter(damaged.values()))


def _exit_if_damaged(counts: Counter[str]) -> None:
    for cause, count in counts.items():
        click.echo(f"left out {counted(count, 'event')}: {cause}", err=True)
    if counts:
        raise click.exceptions.Exit(1)


@events.command()
@click.argument("event_id")
@click.option("--user", "user_id", metavar="USER", help="The event's user, if several events have the id.")
@key_option
@click.option("--position", type=POSITION, metavar="N", help="The event's position, if several have the id.")
@json_option
def show(event_id: str, user_id: str | None, ordering_key: str | None, position: int | None, as_json: bool) -> None:
    """Show the event EVENT_ID as it was sent and as it was read, its corrections, and what each projector did."""
    key = key_of(user_id, ordering_key)
    found: dict[str, Any] = {**stored_events.show(checked_service(), event_id, key, position)}
    if as_json:
        return print_json(found)
    corrections, projectors = found.pop("corrections"), found.pop("projectors")
    found["amended"] = [shown_change(name, one) for name, one in found["amended"].items()]
    print_fields(found | {"original": "the same" if found["original"] == found["plain"] else found["original"]})
    click.echo()
    print_table(("projector", "outcome"), projectors.items())
    click.echo()
    columns = "position", "effect", "in_effect", "author", "reason", "plain"
    return print_records(corrections, "corrections", False, columns)


@events.command()
@event_filters
@click.option(
    "--anonymise", is_flag=True, help="Replace ids and text with pseudonyms, and drop personal and undeclared fields."
)
@click.option("--json", "as_json", is_flag=True, help="No effect: the output is always JSON Lines.")
def export(chosen: Filter, anonymise: bool, as_json: bool) -> None:
    """Write events from one snapshot to standard output, as JSON Lines that `projections ingest` accepts.

    Each event is marked as history, so ingesting the export sends no messages. A filtered export also has the
    corrections and merges that apply to its events. The exit status is 1 if a copy made from the export would be
    incomplete.
    """
    damaged = []

    def leave_out(position: int, reason: str) -> None:
        damaged.append(position)
        print_note(f"the event at position {position} cannot be read and is left out: {reason}")

    service = checked_service()
    try:
        actions.record_export(service, chosen=chosen, anonymise=anonymise)
    except Problem as problem:
        if chosen.ordering_key:
            raise
        print_note(f"warning: {problem}")  # An export must still be able to rescue a read-only or full database.
    anonymiser = Anonymiser(service.registry.parser, secrets.token_bytes(32)) if anonymise else None
    sys.stdout.buffer.writelines(line + b"\n" for line in exporting.lines(service, chosen, leave_out, anonymiser))
    faults = anonymiser.report() if anonymiser else []
    for fault in faults:
        print_note(fault)
    raise click.exceptions.Exit(bool(damaged or faults))


@events.command()
@json_option
def types(as_json: bool) -> None:
    """List every event type in the journal, with its count, the projectors that handle it, and its notices."""
    found = event_types.received(checked_service())
    print_records(found, "events", as_json, ("event_type", "events", "last_received_at", "handled_by"))
    for row in found if not as_json else ():
        for one in row["notices"]:
            latest = f"; the latest is {one['event_id']!r}, at position {one['position']}" if one["event_id"] else ""
            click.echo(f"notice: {described(row['event_type'], one['count'], one['text'])}{latest}")


@events.command()
@click.option("--type", "event_type", metavar="TYPE", help="Only the events that are stored as this type.")
@yes_option
@json_option
def reread(event_type: str | None, yes: bool, as_json: bool) -> None:
    """Apply the current readers and settings to stored events, and rebuild the projectors that this affects.

    The command shows what would change, and asks. It uses this process's PROJECTOR_MODULES and EVENT_TYPE_PREFIXES, so
    an event is also changed back if a reader or prefix is missing here. The exit status is 1 if an archive segment is
    damaged.
    """
    service = checked_service()
    event_type = event_type and checked_id("the type", event_type)
    report = rereading.reread(service, event_type, apply=False)
    if event_type is not None and not (report.events or report.damaged):
        raise NotFound(f"the journal has no event of the type {event_type!r}; see `projections events types`")
    click.echo("\n".join(map(printable, _forecast(report))), err=as_json)
    if report.changed or report.erased or report.duplicates:
        if not yes:
            confirm("Change them?")
        with actions.recording(service, "reread", event_type=event_type):
            report = rereading.reread(service, event_type, apply=True)
        follow = f"; {', '.join(report.projectors)} will be refolded, which `projections rebuild --follow` shows"
        changed = f"changed {counted(report.changed.total(), 'event')}"
        click.echo(changed + follow if report.projectors else changed, err=as_json)
    if as_json:
        print_json(vars(report) | {"changed": dict(report.changed), "damaged": dict(report.damaged)})
    _exit_if_damaged(report.damaged)


def _forecast(report: rereading.Report) -> Iterator[str]:
    yield f"{report.changed.total():,} of {counted(report.events, 'event')} will change"
    yield from (f"  {count:,} read as {event_type}" for event_type, count in report.changed.most_common(20))
    if report.erased:
        yield f"{counted(report.erased, 'event')} will be deleted, because their user or key was erased"
    if report.duplicates:
        yield f"{counted(report.duplicates, 'event')} will be deleted, as duplicates of other stored events"
    if report.unreadable:
        yield f"{counted(report.unreadable, 'event')} would be rejected today or cannot move, and will stay unchanged"
        yield from (f"  position {position}: {reason}" for position, reason in report.reasons.items())
