"""What commands print and ask. Control characters are escaped, so that an id cannot move the cursor or forge a line."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Any

import click
import msgspec
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TaskProgressColumn, TextColumn

from workers.outcomes import Outcome

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
limit_option = click.option(
    "--limit",
    type=click.IntRange(1, 10**9),
    default=100,
    show_default=True,
    metavar="N",
    help="List at most N entries.",
)


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_json(value: Any, indent: int | None = 2) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=indent))


def shown(value: Any) -> str:
    match value:
        case None:
            return "-"
        case datetime():
            return f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"
        case float():
            return f"{value:.6g}"
        case list() | tuple():
            return ", ".join(map(shown, value)) or "-"
        case Enum():
            return shown(value.value)
        case Decimal():
            return f"{value:f}"
    if isinstance(value, dict | msgspec.Struct) or is_dataclass(value):
        value = msgspec.to_builtins(value, enc_hook=str)
    return printable(str(value))


def shown_change(name: str, change: Mapping[str, Any]) -> str:
    return f"{shown(name)} {shown(change['before'])} -> {shown(change['after'])}"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Rows are never wrapped or truncated, so that an id can be copied and a line can be searched for."""
    lines = [[heading.upper() for heading in headings], *([shown(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        click.secho("  ".join(cells).rstrip(), bold=not number)


def print_fields(fields: Mapping[str, Any]) -> None:
    width = max(map(len, fields), default=0)
    for name, value in fields.items():
        click.echo(f"{name:<{width}}  {shown(value)}")


def progress_bars(*extra: ProgressColumn) -> Progress:
    """Bars on standard error, if that is a terminal. Each task needs a `note` field, which is shown after its bar."""
    name, note = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[note]}")
    columns = name, BarColumn(), TaskProgressColumn(), *extra, note
    return Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def print_note(text: str) -> None:
    """Print a line on standard error, where it does not mix with the command's result."""
    click.echo(printable(text), err=True)


def confirm(question: str) -> None:
    click.confirm(question, abort=True, err=True)


def print_result(result: Any, text: str, as_json: bool) -> None:
    print_json(result) if as_json else click.echo(text)


def print_outcome(result: Any, outcome: Outcome, as_json: bool) -> None:
    """Print a line for each part of the outcome. Exit with 1 if any part failed or is pending."""
    print_result(result, "\n".join(printable(str(part)) for part in outcome.parts), as_json)
    if not outcome.ok:
        raise click.exceptions.Exit(1)


def print_warnings(outcome: Outcome) -> None:
    for part in outcome.parts:
        print_note(f"warning: {part}")


def print_records(
    records: Sequence[Mapping[str, Any]],
    noun: str,
    as_json: bool,
    columns: Sequence[str] = (),
    limit: int | None = None,
) -> None:
    """Print up to `limit` records as JSON, or as a table of `columns` (by default all), or else "no NOUN"."""
    if records and not as_json:
        columns = columns or list(records[0])
        print_table(columns, ([record[name] for name in columns] for record in records[:limit]))
    else:
        print_result(records[:limit], f"no {noun}", as_json)
    if limit and len(records) > limit:
        click.echo(f"these are the first {limit}; raise --limit for more", err=True)
