"""`projections pause`, `resume` and `lanes`."""

import click

from tasks.operations import control
from workers.cli.connected import checked_service
from workers.cli.output import json_option, print_outcome
from workers.outcomes.control import of_lanes, of_pause


@click.command()
@click.argument("projector")
@json_option
def pause(projector: str, as_json: bool) -> None:
    """Stop a projector once its batches in flight have ended, or stop a reaction. Its work waits."""
    print_outcome(result := control.pause(checked_service(), projector), of_pause(result), as_json)


@click.command()
@click.argument("projector")
@json_option
def resume(projector: str, as_json: bool) -> None:
    """Resume a paused projector or reaction from where it stopped."""
    print_outcome(result := control.resume(checked_service(), projector), of_pause(result), as_json)


@click.command()
@click.argument("projector")
@click.argument("count", metavar="N", type=int)
@json_option
def lanes(projector: str, count: int, as_json: bool) -> None:
    """Change how many workers can work on a projector at once. Events keep flowing meanwhile."""
    service = checked_service()
    control.set_lanes(service, projector, count)
    changed = control.wait_for_lanes(service, projector)
    result = {"projector": projector, "lanes": count, "changed": changed}
    print_outcome(result, of_lanes(projector, count, changed=changed), as_json)
