"""reference/commands.md, from the commands' help and from the docstrings of the tasks that operators call."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import click

from tasks.celery_tasks import bigquery, commands
from workers.cli import COMMANDS, main

PAGE = "commands.md"
_OPENING = """# Commands and tasks

`projections COMMAND --help` prints the same descriptions, and every command also runs as
`celery -A workers projections COMMAND`. [Operating the service](../how-to/operating.md) shows the common jobs.

| Exit status | Meaning |
|---|---|
| 0 | The command did what was asked |
| 1 | The work was refused, failed or is still pending, or a check found something wrong |
| 2 | The command line cannot be parsed |

Scripts should use `--json`, because the text for people may change between releases.
"""
_TASKS = """## Celery tasks

Any Celery client [with the key prefix](../how-to/redis.md) can send these tasks, with JSON arguments. Each name starts
with `projections.`. The `bq_` tasks go to the queue `bigquery`, and the others to `maintenance`. No task asks for
confirmation. A task that is refused fails with the cause. Flower shows the results, which expire after a day.

| Task | What it does and returns |
|---|---|"""


def walk(group: click.Group, names: list[str], path: str = "") -> Iterator[tuple[str, click.Command]]:
    """The named commands with their full names, each followed by its subcommands."""
    for name in names:
        yield path + name, (command := group.get_command(click.Context(group), name))
        if isinstance(command, click.Group):
            yield from walk(command, list(command.commands), f"{path}{name} ")


def operator_tasks() -> list[Any]:
    return [one for module in (commands, bigquery) for one in vars(module).values() if hasattr(one, "apply_async")]


def render() -> str:
    index = [
        f"| {heading} | {', '.join(f'[`{name}`](#{name})' for name in group)} |" for heading, group in COMMANDS.items()
    ]
    lines = [_OPENING, "| Purpose | Commands |", "|---|---|", *index, ""]
    for heading, group in COMMANDS.items():
        lines += [f"## {heading}\n", *(_section(*one) for one in walk(main, list(group)))]
    return "\n".join([*lines, _TASKS, *map(_task_row, operator_tasks()), ""])


def _section(name: str, command: click.Command) -> str:
    context = click.Context(command)
    usage = " ".join(["projections", name, *command.collect_usage_pieces(context)])
    options = [one for one in command.params if isinstance(one, click.Option) and not one.hidden]
    table = "\n| Option | Meaning |\n|---|---|\n" if options else ""
    rows = "".join(_option_row(one, context) for one in options)
    return f"### {name}\n\n    {usage}\n\n{_marked(inspect.cleandoc(command.help))}\n{table}{rows}"


def _option_row(option: click.Option, context: click.Context) -> str:
    spelling, _ = option.get_help_record(context)
    default = f" The default is `{option.default}`." if option.show_default else ""
    required = " Required." if option.required else ""
    spelling = spelling.replace("|", r"\|")
    return f"| `{spelling}` | {_marked(option.help)}{default}{required} |\n"


def _marked(text: str) -> str:
    """Put options and settings in backticks, unless they already are."""
    return re.sub(r"(`[^`]*`)|--[a-z][a-z-]*|\b[A-Z]+(?:_+[A-Z]+)+\b", lambda found: found[1] or f"`{found[0]}`", text)


def _task_row(task: Any) -> str:
    _, *parameters = inspect.signature(task.function).parameters.values()
    arguments = ", ".join(str(one.replace(annotation=one.empty)) for one in parameters)
    return f"| `{task.function.__name__}({arguments})` | {' '.join(task.function.__doc__.split())} |"
