"""`projections show` and `history`."""

from datetime import date, datetime, time, timedelta
from typing import Any

import click

from models.calendar import zone_named
from models.folding import Change
from tasks import learners
from tasks.errors import NotFound, Problem
from tasks.history import Step, past, steps
from tasks.learners import Learner
from tasks.names import checked_serial, key_of_user
from tasks.service import Service
from tasks.waiting import holdups_of_key
from workers.cli.connected import checked_service
from workers.cli.output import json_option, print_json, print_table, printable, shown

_DUE_SHOWN = 10
_EVER = 2**63 - 1


@click.command()
@click.argument("user")
@click.option("--at", metavar="TIME|POSITION", help="As of a time (2026-05-04T12:00Z), a day's end or a position.")
@click.option("--table", metavar="NAME", help="Print the user's rows of this table or view instead.")
@json_option
def show(user: str, at: str | None, table: str | None, as_json: bool) -> None:
    """Show a user's progress, streak and due reviews.

    With --at they are folded from the events that had occurred by that time, or that the journal held up to that
    position. Nothing is written.
    """
    service, key = checked_service(), key_of_user(user)
    for holdup in (holdup for holdup in holdups_of_key(service, key, _EVER) if holdup.stuck):
        click.echo(printable(f"not up to date: {holdup.reason}"), err=True)
    learner = Learner(service, user)
    if at is not None:
        then = past(service, key, _point(service, at))
        for projector, reason in then.left_out.items():
            click.echo(printable(f"the rows of {projector} are left out: {reason}"), err=True)
        learner = learners.as_of(service, user, then)
    if table:
        _print_rows(learner.rows(table), as_json)
    elif as_json:
        print_json({"progress": learner.progress(), "due": learner.due(_DUE_SHOWN)})
    else:
        _print_learner(learner)


def _point(service: Service, text: str) -> datetime | int:
    """A bare date is the end of that study day in STUDY_TIMEZONE."""
    if (text := text.strip()).isdigit():
        return checked_serial("a position", text)
    try:
        if len(text) <= len("2026-05-04"):
            calendar = service.settings.calendar
            begins = datetime.combine(
                date.fromisoformat(text), time(calendar.day_starts_at), zone_named(calendar.timezone)
            )
            instant = begins + timedelta(days=1, microseconds=-1)
        else:
            instant = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        raise Problem(f"--at {text!a} is no time or position; write 2026-05-04T12:00:00Z, 2026-05-04 or 1234") from None
    if instant.tzinfo is None:
        raise Problem(f"--at {text!a} has no UTC offset; add Z or +09:00")
    if not 1970 <= instant.year < 9000:
        raise Problem(f"--at {text!a} is outside the years 1970 to 8999")
    return instant


def _print_rows(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json(rows)
    elif rows:
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    else:
        click.echo("no rows")


def print_user(service: Service, user_id: str) -> None:
    _print_learner(Learner(service, user_id))


def _print_learner(learner: Learner) -> None:
    row = learner.progress()
    click.secho(printable(learner.user_id), bold=True)
    click.echo(
        f"items     {row['total_items_learned']} learned, {row['items_mastered']} mastered "
        f"({row['mastery_percentage']:.0f}%), {row['items_in_review']} in review\n"
        f"recall    {row['average_recall_rate']:.0%} of {row['total_reviews']} reviews\n"
        f"time      {row['total_study_time_minutes']} min studied, last active {shown(row['last_activity'])}, "
        f"open sessions {row['active_sessions']}\n"
        f"streak    current {row['current_streak']}, longest {row['longest_streak']}, "
        f"last studied {shown(row['last_study_date'])}\n"
        f"due       {row['items_due_today']} today ({row['today']}), {row['items_overdue']} overdue, "
        f"earliest {shown(row['next_review_date'])}"
    )
    if due := learner.due(_DUE_SHOWN):
        click.echo()
        print_table(("due", "item", "title"), [(one["date"], one["item_id"], one["title"]) for one in due])
    if (more := row["items_due_today"] + row["items_overdue"] - len(due)) > 0:
        click.echo(f"and {more} more")


@click.command()
@click.argument("user")
@click.option("--item", help="Only the events that name this item.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each event, one per line.")
def history(user: str, item: str | None, as_json: bool) -> None:
    """List a user's events in the journal's order, each with the rows and columns that it changed."""
    listed = 0
    for step in steps(checked_service(), key_of_user(user)):
        if item is None or str(step.event.get("item_id")) == item:
            listed += 1
            (_print_step_as_json if as_json else _print_step)(step)
    if not listed:
        raise NotFound(f"the journal has no events of the user {user!a}{f' for the item {item!a}' if item else ''}")


def _columns(change: Change) -> list[tuple[str, Any, Any]]:
    """The built-in rows' stamps and runs of days are how a fold remembers, not what it means."""
    if not change.table.built_in:
        return change.columns()
    return [column for column in change.columns() if not column[0].endswith("stamp") and column[0] != "runs"]


def _kind(change: Change) -> str:
    return "new" if change.before is None else "deleted" if change.after is None else "changed"


def _print_step_as_json(step: Step) -> None:
    changes = [
        {
            "table": change.table.name,
            "key": dict(zip(change.table.key, change.key, strict=True)),
            "kind": _kind(change),
            "columns": {name: {"before": before, "after": after} for name, before, after in _columns(change)},
        }
        for change in step.changes
    ]
    print_json(vars(step) | {"changes": changes}, indent=None)


def _print_step(step: Step) -> None:
    event_id = shown(step.event.get("event_id"))
    click.secho(f"{step.position}  {shown(step.occurred_at)}  {shown(step.event_type)}  {event_id}", bold=True)
    for change in step.changes:
        row, kind = f"{change.table.name} {shown(change.key[1:])}".removesuffix(" -"), _kind(change)
        if kind == "changed":
            columns = [f"{name} {shown(before)} -> {shown(after)}" for name, before, after in _columns(change)]
        else:
            columns = [kind, *(f"{name} {shown(after)}" for name, _, after in _columns(change) if kind == "new")]
        if columns:
            click.echo(f"    {row}: {'; '.join(columns)}")
    for projector, reason in step.left_out.items():
        click.echo(f"    {projector}: {printable(reason)}")
