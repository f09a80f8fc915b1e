"""The options with which `dlq` and `rejected` choose what to list or act on."""

from collections.abc import Callable
from typing import Any

import click

key_option = click.option("--key", "ordering_key", metavar="KIND:ID", help="Any ordering key, in place of a user.")


def filters(command: Callable[..., Any]) -> Callable[..., Any]:
    """The parameters are named after `Selection`'s fields."""
    command = click.option("--error", metavar="TEXT", help="Only those whose error or reason contains this.")(command)
    command = click.option("--user", "user_id", metavar="USER", help="Only this user's.")(key_option(command))
    return click.option("--projector", metavar="NAME", help="Only this projector's.")(command)


def targets(command: Callable[..., Any]) -> Callable[..., Any]:
    command = click.option("--all", "everything", is_flag=True, help="All of them.")(command)
    return filters(click.argument("ids", metavar="[ID]...", nargs=-1, type=int)(command))
