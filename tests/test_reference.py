"""Every setting, command, option and operator's task has a description, and is in the generated reference."""

import inspect
import re
from dataclasses import dataclass

import click
import pytest

from docs.generate import commands, settings
from tasks.runtime.timing import Timing
from tests.test_docs import MANUAL
from workers.cli import main
from workers.settings import Settings

COMMANDS = dict(commands.walk(main, main.list_commands(click.Context(main))))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_describes_itself_and_each_argument_and_option(name):
    command = COMMANDS[name]
    assert command.help
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            assert (parameter.help or "").endswith("."), parameter.opts
        elif not isinstance(parameter.type, click.Choice):
            assert parameter.human_readable_name.strip("[].") in command.help


@pytest.mark.parametrize("task", commands.operator_tasks(), ids=lambda task: task.function.__name__)
def test_an_operators_task_describes_itself_and_each_argument(task):
    _, *arguments = inspect.signature(task.function).parameters
    assert task.function.__doc__
    assert [name for name in arguments if name not in task.function.__doc__] == []


def test_the_reference_has_subcommands_and_tasks():
    page = commands.render()
    assert "\n### events void\n" in page
    assert "| `merge(user_id, into_user_id, reason=None)` |" in page


def test_every_setting_has_a_row():
    variables = {name.upper() for name in Settings.model_fields.keys() - {"timing"}} | Timing().by_variable().keys()
    assert sorted(re.findall(r"^\| `(\w+)` \|", settings.render(), re.MULTILINE)) == sorted(variables)


def test_a_setting_without_a_description_is_refused():
    @dataclass
    class Undescribed:
        size: int = 1

    with pytest.raises(ValueError, match=r"Undescribed\.size needs a docstring"):
        list(settings.declared(Undescribed))


def test_the_manual_names_only_timing_that_exists():
    assert set(re.findall(r"TIMING__[A-Z_]*[A-Z]", MANUAL)) <= Timing().by_variable().keys()
