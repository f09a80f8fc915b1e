"""The option `--key`, and the options with which `dlq` and `rejected` choose what to list or act on."""

from collections.abc import Callable
from typing import Any

import click

key_option = click.option(
    "--key", "ordering_key", metavar="KIND:ID", help="Any ordering key in place of a user, such as sku:A-1."
)


def filters(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the filter options, whose parameters are named after the fields of `Selection`."""
    command = click.option("--error", metavar="TEXT", help="Only entries whose error or reason contains TEXT.")(command)
    command = click.option("--user", "user_id", metavar="USER", help="Only this user's entries.")(key_option(command))
    return click.option("--projector", metavar="NAME", help="Only this projector's entries.")(command)


def targets(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the filter options, the ID arguments and --all."""
    command = click.option(
        "--all", "everything", is_flag=True, help="Act on every entry; needed if no ID or filter is given."
    )(command)
    return filters(click.argument("ids", metavar="[ID]...", nargs=-1, type=int)(command))
