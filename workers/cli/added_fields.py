"""The option `--set`, which `ingest` and `publish` share."""

import click

from models.events.names import folded


def _fields(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    fields: dict[str, str] = {}
    for one in given:
        name, _, value = map(str.strip, one.partition("="))
        if not (name and value):
            raise click.BadParameter(f"{one!r} is not NAME=VALUE, such as event_type=ItemRecalled")
        if folded(name) in map(folded, fields):
            raise click.BadParameter(f"{name} is given twice")
        fields[name] = value
    return fields


set_option = click.option(
    "--set",
    "added",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_fields,
    help="Give this field to every row of a CSV file that has no value for it. May be repeated.",
)
