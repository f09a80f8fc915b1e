"""The entry point of `projections` and `celery projections`, and the check that no other module shadows this package's.

Celery imports this module whichever app it runs, and that app may have a `models`, `tasks` or `workers` of its own. So
this module has a name that no project uses, and imports none of the three until a command runs.
"""

from collections.abc import Iterable
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

PACKAGES = ("models", "tasks", "workers")


def name_clash(names: Iterable[str] = PACKAGES, folder: Path | None = None) -> str | None:
    """The error message if one of these names imports another project's file, or would do so from `folder`."""
    for name in names:
        spec = PathFinder.find_spec(name, [str(folder)]) if folder else find_spec(name)
        if not (spec and spec.origin):  # A folder without __init__.py shadows nothing.
            continue
        if not Path(spec.origin).parents[bool(spec.submodule_search_locations)].samefile(Path(__file__).parent):
            return (
                f"{spec.origin} has the same name as progress-projection-service's `{name}`, and one process can "
                f"import only one of them. Rename yours or move it into a package (myapp.{name}), or work in "
                "another folder and keep yours off PYTHONPATH"
            )
    return None


def exit_on_name_clash(names: Iterable[str] = PACKAGES) -> None:
    if clash := name_clash(names):
        raise SystemExit(f"Error: {clash}")


class _Deferred(click.Command):
    """Hands the whole command line to `workers.cli`."""

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        exit_on_name_clash()
        from workers import cli

        return cli.main.make_context(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        return ctx.command.invoke(ctx)


main = _Deferred("projections", help="Turn learning events into exact read models.")
