"""A group's up-to-date members, for an operator who is about to erase or export them."""

from collections.abc import Iterator

from models.projection.projector import Projector
from tasks.db.errors import Problem
from tasks.journal import tombstones
from tasks.projection import projector_state, rollups
from tasks.queries import groups, waits
from tasks.refold import rebuild_jobs
from tasks.runtime.service import Service


def current(service: Service, group: str) -> list[str]:
    """Wait until the table of members reflects the inbox and the journal, and return the members' keys.

    Raises `Problem` with the cause if the table cannot be brought up to date.
    """
    makers = service.registry.upstream(groups.claim_of(service, group).group.table)
    try:
        waits.wait_for_projectors(service, makers=frozenset(one.name for one in makers))
        for cause in _being_rebuilt(service, [one for one in makers if isinstance(one, Projector)]):
            raise Problem(cause)
        for rollup in (one for one in rollups.stale(service, service.database) if one in makers):
            raise Problem(f"the rollup {rollup.name} may differ from its source; run `projections migrate`")
    except Problem as problem:
        raise Problem(f"the members of {group} are not up to date, so nothing was done: {problem}") from None
    members = groups.members(service, service.database, group)
    erased = tombstones.erased(service.database, members) - tombstones.inactive(service.database, members).keys()
    return [key for key in members if key not in erased]


def _being_rebuilt(service: Service, projectors: list[Projector]) -> Iterator[str]:
    states, running = projector_state.of_all(service.database), rebuild_jobs.progress(service.database)
    for projector in projectors:
        if any(one["projector"] == projector.name for one in running):
            yield f"{projector.name} is being rebuilt; wait for that to end"
        elif owed := states[projector.name].rebuild_owed:
            yield f"{projector.name} needs a rebuild, because {owed}; run `projections rebuild {projector.name}`"
        elif unfilled := states[projector.name].why_unfilled(projector):
            yield f"{projector.name} {unfilled}"
