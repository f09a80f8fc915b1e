"""`projections rebuild`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

import click

from models.quantities import duration
from tasks.db.errors import Outage, Problem
from tasks.derived import status as derived
from tasks.queries.status import status
from tasks.refold import rebuild_jobs
from tasks.runtime.service import Service
from workers.cli.connected import checked_service
from workers.cli.output import json_option, print_outcome, print_result, progress_bars
from workers.outcomes.control import of_cancelled, of_started, work_of

_ADVICE = "`projections rebuild --follow` shows it, and `projections rebuild --cancel` ends it"


@click.command()
@click.argument("projectors", metavar="[PROJECTOR]...", nargs=-1)
@click.option("--user", "user_id", metavar="USER", help="Rebuild only this user.")
@click.option(
    "--from-position",
    type=int,
    default=0,
    metavar="N",
    help="Rebuild only the keys that have an event at or after position N, each in full.",
)
@click.option(
    "--batch-size",
    type=int,
    metavar="N",
    help="The number of events in a chunk, by default 2,000. Larger chunks delay new events for longer.",
)
@click.option(
    "--parallelism",
    type=int,
    metavar="N",
    help="The number of a projector's chunks that run at once, by default its number of lanes.",
)
@click.option(
    "--adopt", is_flag=True, help="First accept the version in this code, even if it is older, as in a rollback."
)
@click.option("--follow", is_flag=True, help="Start nothing, and wait for the rebuilds that are running.")
@click.option("--cancel", is_flag=True, help="Cancel the rebuilds that are running.")
@json_option
def rebuild(projectors: tuple[str, ...], follow: bool, cancel: bool, as_json: bool, **options: Any) -> None:
    """Have the workers refold every key of each PROJECTOR, or of all projectors, and wait until they finish.

    A rebuild corrects the rows that differ and removes the rows that no event produces. It also takes a derived table's
    name. Events keep flowing meanwhile, and queries always see either a key's old rows or its new rows. The rebuild
    continues after Ctrl-C or a crash. The exit status is 1 unless every key was refolded.
    """
    service = checked_service()
    if (follow or cancel) and (follow == cancel or any(options.values())):
        raise click.UsageError("--follow and --cancel cannot be combined with each other or with a rebuild's options")
    if cancel:
        return print_outcome(ended := rebuild_jobs.cancel(service, projectors), of_cancelled(ended), as_json)
    if follow:
        names = [projector.name for projector in service.registry.writers(projectors)]
        ids = [one["id"] for one in rebuild_jobs.progress(service.database) if one["projector"] in names]
    else:
        ids = rebuild_jobs.request(service, projectors, **options)
        if not ids and service.registry.writers(projectors):
            return print_outcome([], of_started([]), as_json)
    ended = _follow(service, ids)
    print_result(ended, "\n".join(map(_outcome, ended)) or "no rebuild is running", as_json)
    raise click.exceptions.Exit(any(one["state"] != "done" or one["keys_failed"] for one in ended))


def _follow(service: Service, ids: list[int]) -> list[rebuild_jobs.Rebuild]:
    running: list[rebuild_jobs.Rebuild] = []
    try:
        with progress_bars() as bar:
            bars = {number: bar.add_task("", total=None, note="") for number in ids}
            for running in _polled(service, ids):
                for one in running:
                    done: dict[str, Any] = {
                        "completed": one["chunks_done"],
                        "total": one["chunks"],
                        "note": _time_left(one),
                    }
                    bar.update(bars[one["id"]], description=one["projector"], **done)
    except KeyboardInterrupt:
        raise Problem(f"the rebuild is still running; {_ADVICE}") from None
    return running


def _time_left(one: rebuild_jobs.Rebuild) -> str:
    return "" if one["seconds_left"] is None else f"about {duration(one['seconds_left'])} left"


def _polled(service: Service, ids: list[int]) -> Iterator[list[rebuild_jobs.Rebuild]]:
    reported_at = served_at = monotonic()
    while True:
        with suppress(Outage):
            yield (found := rebuild_jobs.progress(service.database, ids))
            if not (running := [one for one in found if one["state"] == "running"]):
                return
            if monotonic() - reported_at > service.timing.rebuild_report:
                reported_at = monotonic()
                if _report_progress(service, running):
                    served_at = reported_at
                elif reported_at - served_at > service.timing.command_give_up:
                    raise Problem(f"the rebuild is waiting for a worker; {_ADVICE}")
        sleep(0.1)


def _report_progress(service: Service, running: list[rebuild_jobs.Rebuild]) -> bool:
    """Print each rebuild's progress or obstacle. Returns whether any of them has a worker."""
    projectors, served = status(service).projectors, False
    obstacles = {one.name: one.shut_out for one in projectors if one.state == "shut_out"}
    obstacles |= {one.name: one.obstacle for one in derived.status(service)}
    for one in running:
        name = one["projector"]
        if obstacles.get(name) or not service.heartbeats.served([name]):
            click.echo(f"{name}: {obstacles.get(name) or 'no worker serves its queue'}", err=True)
            continue
        served = True
        service.wake(rebuild_jobs.first_tasks(one))  # In case beat is not running.
        if not sys.stderr.isatty():
            click.echo(
                f"{name}: {one['chunks_done']} of {one['chunks'] or '?'} chunks {_time_left(one)}".rstrip(), err=True
            )
    return served


def _outcome(one: rebuild_jobs.Rebuild) -> str:
    return f"{one['projector']}: {one['state']} after {duration(one['seconds'])}, {work_of(one)}"
