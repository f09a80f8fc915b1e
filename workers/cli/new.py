"""`projections new`."""

import re
from importlib.machinery import PathFinder
from importlib.resources import files
from importlib.util import find_spec
from keyword import iskeyword
from pathlib import Path
from string import Template
from sys import stdlib_module_names
from typing import Any

import click

from projections_cli import name_clash
from tasks.bigquery.journal_export import ANALYTICS
from tasks.db.errors import Problem
from tasks.runtime.registry import Registry
from workers.bootstrap import registry_of
from workers.settings import load_settings


@click.command()
@click.argument("name")
def new(name: str) -> None:
    """Write a small working projector to NAME.py, and its test to test_NAME.py, in the current folder.

    It overwrites nothing, and prints how to run the projector.
    """
    # If the user's project has its own `models`, tests cannot import `models.testing`, so write only the service test.
    test = "import pytest\n" if name_clash(["models"], Path.cwd()) else _render("test", name)
    test += _render("service_test", name)
    texts = {Path(f"{name}.py"): _render("projector", name), Path(f"test_{name}.py"): test}
    try:
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name):  # This leaves room for the table's suffix.
            raise Problem(f"{name!r} must start with a letter, and have up to 40 lower-case letters, digits and _")
        if taken := [path for path in texts if path.exists() or path.is_symlink()]:
            raise Problem(f"{taken[0]} already exists")
        _check_unused(name)
    except Problem as error:
        raise Problem(f"nothing was written, so choose another NAME: {error}") from None
    for path, text in texts.items():
        try:
            with path.open("x") as file:
                file.write(text)
        except OSError as error:
            raise Problem(f"cannot write {path.absolute()}: {error.strerror}") from None
    click.echo(_render("next_steps", name), nl=False)


def _render(template: str, name: str) -> str:
    text = (files(__package__) / "templates" / f"{template}.txt").read_text()
    return Template(text).substitute(name=name, Name=name.title().replace("_", ""))


def _check_unused(name: str) -> None:
    """NAME becomes a module, a queue, a table and an event type, and each must be free."""
    if iskeyword(name):
        raise Problem(f"{name} is a Python keyword")
    if name in {*stdlib_module_names, "pytest", "conftest"} or find_spec(name) or PathFinder.find_spec(name, [""]):
        raise Problem(f"Python would confuse {name}.py with the existing module or folder {name}")
    registry = registry_of(load_settings(local_stack=False))
    if name in (*registry.queues, ANALYTICS):
        raise Problem(f"the service already has a projector or queue named {name}")
    declared: dict[str, Any] = {"__name__": name}
    exec(_render("projector", name), declared)
    Registry([*registry.projectors.values(), *registry.live.values(), *declared.values()])
