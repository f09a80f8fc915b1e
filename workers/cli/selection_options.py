"""The options with which `dlq` and `rejected` choose what to list or act on."""

from collections.abc import Callable
from typing import Any

import click

_FILTERS = (
    click.option("--error", metavar="TEXT", help="Only those whose error or reason contains this."),
    click.option("--user", "user_id", metavar="USER", help="Only this user's."),
    click.option("--projector", metavar="NAME", help="Only this projector's."),
)
_TARGETS = (
    click.option("--all", "everything", is_flag=True, help="All of them."),
    click.argument("ids", metavar="[ID]...", nargs=-1, type=int),
)


def filters(command: Callable[..., Any]) -> Callable[..., Any]:
    """Their names are those of `Selection`'s fields."""
    for option in _FILTERS:
        command = option(command)
    return command


def targets(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in _TARGETS:
        command = option(command)
    return filters(command)
