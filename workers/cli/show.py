"""`projections show` and `history`."""

import click

from models.projection.changes import State
from tasks.db.arguments import MAX_SERIAL, named, one_key
from tasks.db.errors import NotFound
from tasks.journal import aliases
from tasks.learning import learners
from tasks.learning.learners import Learner
from tasks.queries.event_filter import Filter
from tasks.queries.history import Past, Step, by_table, point, present, steps
from tasks.queries.read_your_writes import holdups_of_key
from tasks.runtime.service import Service
from workers.cli.connected import checked_service
from workers.cli.event_filters import item_option, since_option, until_option
from workers.cli.output import (
    json_option,
    print_json,
    print_note,
    print_records,
    print_table,
    printable,
    shown,
    shown_change,
)
from workers.cli.selection_options import key_option

_DUE_SHOWN = 10


@click.command()
@click.argument("user", required=False)
@key_option
@click.option(
    "--at", metavar="WHEN", help="Show the state as of a time (2026-05-04T12:00Z), a date (2026-05-04) or a position."
)
@click.option("--table", metavar="NAME", help="Print the user's rows of this table or view instead.")
@json_option
def show(user: str | None, ordering_key: str | None, at: str | None, table: str | None, as_json: bool) -> None:
    """Show the progress, streak and due reviews of USER, or with --key all the rows of any ordering key.

    With --at, the rows are folded from the events that had occurred by that time, or that the journal held up to that
    position. Nothing is written. A date means the end of that study day, in the zone of the user's last study event by
    then. Without study events, the zone is that of the last event that names a zone, or else STUDY_TIMEZONE.
    """
    service = checked_service()
    key = aliases.resolved(service.database, one_key(user, ordering_key))
    for holdup in (holdup for holdup in holdups_of_key(service, key, MAX_SERIAL) if holdup.stuck):
        print_note(f"not up to date: {holdup.reason}")
    then = None if at is None else _past(service, key, at)
    if user is None:
        return _print_rows(key, then.state if then else present(service, key), table, as_json)
    learner = Learner.of_key(service, key)
    learner = learners.as_of(service, learner.user_id, then) if then else learner
    if table:
        print_records(learner.rows(table), "rows", as_json)
    elif as_json:
        print_json({"progress": learner.progress(), "due": learner.due(_DUE_SHOWN)})
    else:
        print_learner(learner)


def _past(service: Service, key: str, at: str) -> Past:
    then = learners.past(service, key, point("--at", at))
    part = "the end of" if then.is_end_of_day else "during"
    click.echo(f"as of {shown(then.instant)}, {part} {then.day} in {then.timezone}", err=True)
    for projector, reason in then.left_out.items():
        print_note(f"the rows of {projector} are left out: {reason}")
    for position, reason in then.unreadable.items():
        print_note(f"the event at position {position} cannot be read and is left out: {reason}")
    return then


def _print_rows(key: str, state: State, only: str | None, as_json: bool) -> None:
    tables = by_table(state)
    if not tables or (only and only not in tables):
        raise NotFound(f"{named(key)} has no rows{f' in a table called {only!r}' if only else ''}")
    if only:
        return print_records(tables[only], "rows", as_json)
    if as_json:
        return print_json(tables)
    for name, records in tables.items():
        click.secho(name, bold=True)
        print_records(records, "rows", as_json)


def print_learner(learner: Learner) -> None:
    row = learner.progress()
    click.secho(printable(learner.user_id), bold=True)
    click.echo(
        f"day       {row['today']} in {row['timezone']}\n"
        f"items     {row['total_items_learned']} learned, {row['items_mastered']} mastered "
        f"({row['mastery_percentage']:.0f}%), {row['items_in_review']} in review\n"
        f"recall    {row['average_recall_rate']:.0%} of {row['total_reviews']} reviews\n"
        f"time      {row['total_study_time_minutes']} min studied, last active {shown(row['last_activity'])}, "
        f"open sessions {row['active_sessions']}\n"
        f"streak    current {row['current_streak']}, longest {row['longest_streak']}, "
        f"last studied {shown(row['last_study_date'])}\n"
        f"due       {row['items_due_today']} today, "
        f"{row['items_overdue']} overdue, earliest {shown(row['next_review_date'])}"
    )
    if due := learner.due(_DUE_SHOWN):
        click.echo()
        print_table(("due", "item", "title"), [(one["date"], one["item_id"], one["title"]) for one in due])
    if (more := row["items_due_today"] + row["items_overdue"] - len(due)) > 0:
        click.echo(f"and {more} more")


@click.command()
@click.argument("user", required=False)
@key_option
@item_option
@since_option
@until_option
@click.option("--table", metavar="NAME", help="Only the changes to this table.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each event, one per line.")
def history(user: str | None, ordering_key: str | None, table: str | None, as_json: bool, **parts: str | None) -> None:
    """List the events of USER in the journal's order, each with the rows and columns that it changed.

    A corrected event is marked, and shows what it changes as corrected. The filters match an amended event both as sent
    and as amended. The exit status is 1 if no event matches.
    """
    service, listed = checked_service(), 0
    key = aliases.resolved(service.database, one_key(user, ordering_key))
    chosen = Filter.of(service.settings.calendar, **parts)
    for step in steps(service, key, chosen, table):
        listed += 1
        print_json(step, indent=None) if as_json else _print_step(step)
    if not listed:
        which = f" for the item {chosen.item_id!r}" if chosen.item_id else ""
        others = " that match" if chosen.since or chosen.until or table else ""
        raise NotFound(f"the journal has no events of {named(key)}{which}{others}")


def _print_step(step: Step) -> None:
    event_id = shown(step.event.get("event_id"))
    click.secho(f"{step.position}  {shown(step.occurred_at)}  {shown(step.event_type)}  {event_id}", bold=True)
    click.echo(f"    study day {shown(step.study_day)} in {shown(step.timezone)}, arrived {shown(step.received_at)}")
    if step.corrected:
        new = (f"; {shown_change(name, one)}" for name, one in step.amended.items())
        click.echo(f"    {step.corrected['as']} by {shown(step.corrected['by'])}{''.join(new)}")
    if step.unreadable:
        click.echo(f"    cannot be read, so the changes below are without it: {printable(step.unreadable)}")
    for change in step.changes:
        row = f"{change['table']} {shown(list(change['key'].values())[1:])}".removesuffix(" -")
        kind, values = change["kind"], change["columns"].items()
        if kind == "changed":
            columns = [shown_change(name, one) for name, one in values]
        else:
            columns = [kind, *(f"{name} {shown(one['after'])}" for name, one in values if kind == "new")]
        if columns:
            click.echo(f"    {row}: {'; '.join(columns)}")
    for projector, reason in step.left_out.items():
        click.echo(f"    {projector}: {printable(reason)}")
