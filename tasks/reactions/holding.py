"""Holding back a message that an event may yet withdraw, while its projector has not applied that event."""

from typing import Any

from models.projection.projector import Projector
from models.projection.reactions import Notify
from tasks.db import arrays
from tasks.db.database import Statements
from tasks.journal import survey
from tasks.projection import checkpoints
from tasks.reactions.outbox import Declared
from tasks.runtime.service import Service

CAUSES = {
    "parked": "a parked key, whose events {0} has not applied; see `projections dlq list --projector {0}`",
    "backlog": "events that {0} has yet to apply; see `projections status`",
    "merge": "a merge that {0} has yet to apply; see `projections status`",
}
# For a row of `planned`: why it is held, or NULL. Only events that came before a timer fell due hold it, so that
# steady traffic cannot hold it for ever. A merged user's messages wait, because the merge may be undone.
WHY = f"""
    CASE WHEN NOT %(holds)s OR until <= now() THEN NULL
         WHEN {survey.is_merged("planned.ordering_key")} THEN 'merge'
         WHEN at IS NULL THEN NULL
         WHEN ordering_key = ANY(%(parked)s::text[]) THEN 'parked'
         WHEN {survey.has_unapplied("planned.ordering_key", "greatest(due_at, retry_at)")} THEN 'backlog' END
"""


def progress(service: Service, tx: Statements, reaction: Declared) -> dict[str, Any]:
    """The parameters of WHY. Read them before planning, so that whatever they count as applied is also planned."""
    projector = service.registry.writer(reaction.source)
    assert isinstance(projector, Projector)
    holds = isinstance(reaction, Notify)
    # In this order, since a lane that parks a key also moves past its event.
    positions = (checkpoints.of_lanes(tx, projector) if holds else []) or [0]
    parked = checkpoints.parked_keys(tx, projector) if holds else []
    return {"holds": holds, "parked": arrays.array(parked), **survey.unapplied_by(projector.event_types, positions)}
