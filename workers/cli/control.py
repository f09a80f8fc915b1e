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
    """Pause PROJECTOR, which may also name a derived table or a reaction.

    A projector first finishes its batches in flight. New work waits until `projections resume`, and none is lost.
    """
    print_outcome(result := control.pause(checked_service(), projector), of_pause(result), as_json)


@click.command()
@click.argument("projector")
@json_option
def resume(projector: str, as_json: bool) -> None:
    """Resume PROJECTOR, which may also name a derived table or a reaction, from where it stopped."""
    print_outcome(result := control.resume(checked_service(), projector), of_pause(result), as_json)


@click.command()
@click.argument("projector")
@click.argument("count", metavar="N", type=int)
@json_option
def lanes(projector: str, count: int, as_json: bool) -> None:
    """Give PROJECTOR N lanes, so that N worker processes can run it at once.

    Events keep flowing during the change. The number lasts until `lanes` changes in the projector's code.
    """
    service = checked_service()
    control.set_lanes(service, projector, count)
    changed = control.wait_for_lanes(service, projector)
    result = {"projector": projector, "lanes": count, "changed": changed}
    print_outcome(result, of_lanes(projector, count, changed=changed), as_json)
