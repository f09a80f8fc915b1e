"""`projections pause`, `resume` and `lanes`."""

import click

from tasks.operations import control
from workers.cli.connected import checked_service
from workers.cli.output import json_option, print_result


@click.command()
@click.argument("projector")
@json_option
def pause(projector: str, as_json: bool) -> None:
    """Stop a projector once its batches in flight have ended, or stop a reaction. Its work waits."""
    print_result(control.pause(checked_service(), projector), f"{projector} is paused", as_json)


@click.command()
@click.argument("projector")
@json_option
def resume(projector: str, as_json: bool) -> None:
    """Resume a paused projector or reaction from where it stopped."""
    print_result(control.resume(checked_service(), projector), f"{projector} is running", as_json)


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
    print_result({"projector": projector, "lanes": count, "changed": changed}, text, as_json)
