"""`projections pause`, `resume` and `lanes`."""

from typing import Any

import click

from tasks import control
from workers.cli.connected import checked_service
from workers.cli.output import json_option, print_json


@click.command()
@click.argument("projector")
@json_option
def pause(projector: str, as_json: bool) -> None:
    """Stop a projector once its batches in flight have ended. Its events wait in the journal."""
    _report(control.pause(checked_service(), projector), f"{projector} is paused", as_json)


@click.command()
@click.argument("projector")
@json_option
def resume(projector: str, as_json: bool) -> None:
    """Let a paused projector go on from where it stopped."""
    _report(control.resume(checked_service(), projector), f"{projector} is running", as_json)


@click.command()
@click.argument("projector")
@click.argument("count", metavar="N", type=int)
@json_option
def lanes(projector: str, count: int, as_json: bool) -> None:
    """Change how many workers can work on a projector at once. Events keep flowing meanwhile."""
    service = checked_service()
    control.set_lanes(service, projector, count)
    changed = control.wait_for_lanes(service, projector)
    text = f"{projector} has {count} lanes" if changed else f"{projector} will have {count} lanes once it runs again"
    _report({"projector": projector, "lanes": count, "changed": changed}, text, as_json)


def _report(result: dict[str, Any], text: str, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        click.echo(text)
