"""Whether the service has done all that it can, and what has gone wrong on the way."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

from tasks.db.errors import Problem
from tasks.inbox import entries as inbox
from tasks.ingest import rejected
from tasks.journal import entries
from tasks.journal.selection import Selection
from tasks.operations import expiring
from tasks.outbox import records, waking
from tasks.projection import dead_letters
from tasks.queries.read_your_writes import Write, look
from tasks.reactions.extension import Reactions
from tasks.refold import rebuild_jobs
from tasks.runtime.service import Service


def unfinished(service: Service) -> str | None:
    """Describe the work that is still under way, or raise `Problem` if it is stuck.

    Each stage is checked before the stages that it feeds, so work that moves on meanwhile is not missed.
    """
    recorded, rebuilds = inbox.last_id(database := service.database), rebuild_jobs.progress(database)
    holdups = look(service, Write(0, recorded=recorded)).holdups if recorded else []
    if not holdups and expiring.is_behind(service):
        service.wake([expiring.WORK])
        return "personal fields are being redacted"
    holdups = holdups or look(service, Write(entries.head(database))).holdups
    reasons = [*(one.reason for one in holdups), *(f"{one['projector']} is being rebuilt" for one in rebuilds)]
    busy = "\n".join(reasons) or _unsent(service)
    _check_dead_letters(service)
    if any(one.stuck for one in holdups):
        raise Problem(busy)
    return busy


def _unsent(service: Service) -> str | None:
    destinations = service.extension(Reactions).destinations(service)
    waits = records.waits(service.database, [sink for one in destinations for sink in one.sinks])
    due = [one for one in destinations if waits.get(one.name, inf) <= 0]
    waking.wake_due(service, due)  # After the clock moves, only the next `maintain` would wake them.
    return f"the {due[0].name} has messages to send; see `projections reactions`" if due else None


def _check_dead_letters(service: Service) -> None:
    for one in dead_letters.select(service, Selection(), dead_letters.OPEN):
        if one["kind"] != "conflict":
            failure = f"{one['projector']} failed on {one['ordering_key']}: {one['error']}"
            raise Problem(f"{failure}\n\n{dead_letters.show(service, one['id'])['traceback']}".rstrip())


class Rejections:
    """Fails a test once for each rejected event, unless a response has already given the test the reason."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._known: set[tuple[int, str]] = set()

    def check(self) -> None:
        if new := self._all() - self._known:
            self._known |= new
            raise Problem("\n".join(f"an event was rejected: {reason}" for _, reason in sorted(new)))

    @contextmanager
    def answered(self) -> Iterator[None]:
        before = self._all()
        try:
            yield
        finally:
            self._known |= self._all() - before

    def _all(self) -> set[tuple[int, str]]:
        invalid = rejected.select(self._service, Selection(), state=None)
        letters = dead_letters.select(self._service, Selection())
        conflicts = {(one["id"], one["error"]) for one in letters if one["kind"] == "conflict"}
        return {(one["id"], one["reason"]) for one in invalid} | conflicts
