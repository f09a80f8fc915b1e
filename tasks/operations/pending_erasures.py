"""What still holds a key after its events and rows are deleted. The tombstone is released once nothing does."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from time import monotonic, sleep

from redis import RedisError

from tasks.broker import results
from tasks.db.errors import Outage, Problem
from tasks.journal import merges, tombstones
from tasks.projection import projector_state, reconcile, rollups
from tasks.refold import rebuild_jobs
from tasks.runtime.extension import Holder, extensions_of
from tasks.runtime.service import Service


def holders(service: Service, keys: Collection[str]) -> list[Holder]:
    """Everything that still holds any of the keys, according to PostgreSQL."""
    if not keys:
        return []
    return [
        *(one for extension in extensions_of(service) for one in extension.holding(service, keys)),
        *_behind_an_unmerge(service, keys),
        *_behind_a_reread(service, keys),
        *_in_stale_rollups(service, keys),
        *(
            Holder(held, f"the rebuild of {name} keeps the id as a chunk's boundary, until it ends", by_itself=True)
            for name, held in rebuild_jobs.at_edges(service.database, keys).items()
        ),
    ]


def _behind_an_unmerge(service: Service, keys: Collection[str]) -> Iterator[Holder]:
    former = tombstones.former_keys(service.database, keys)
    others = {other for own in former.values() for other in own}
    for projector in service.registry.with_rows() if others else ():
        owned = dict.fromkeys(filter(projector.owns, others), 0)
        behind = merges.still_merging(service.database, owned | reconcile.positions(service.database, projector, owned))
        if held := [key for key, own in former.items() if not behind.isdisjoint(own)]:
            cause = f"the projector {projector.name} has yet to refold a user whom they were once merged into"
            yield Holder(held, cause, queue=projector.name)


def _behind_a_reread(service: Service, keys: Collection[str]) -> Iterator[Holder]:
    """After a reread moves events, their former keys' rows keep the data until the rebuild.

    Nothing records whose events moved, so every erasure waits.
    """
    for name, state in projector_state.of_all(service.database).items():
        if state.rebuild_owed == projector_state.EVENTS_MOVED and name in service.registry.projectors:
            running = any(one["projector"] == name and one["whole"] for one in rebuild_jobs.progress(service.database))
            step = "its rebuild is running" if running else f"run `projections rebuild {name}`"
            yield Holder(keys, f"the rows of {name} still show events that a reread moved; {step}", by_itself=running)


def _in_stale_rollups(service: Service, keys: Collection[str]) -> Iterator[Holder]:
    """A stale rollup's groups and extremes may show values of deleted rows. Counts and sums name nobody."""
    unreleased = list(tombstones.times(service.database, keys))  # A released key has already left every rollup.
    for rollup in rollups.stale(service, service.database) if unreleased else ():
        if rollup.by or rollup.extremes:
            cause = (
                f"the rollup {rollup.name} may still show values of their rows, until `projections migrate` mends it"
            )
            yield Holder(unreleased, cause, by_itself=True)


def release(service: Service, keys: Collection[str]) -> list[Holder]:
    """Release the tombstones of the keys that nothing holds, and return what holds the other keys."""
    found = holders(service, keys)
    if free := set(keys).difference(*(one.keys for one in found)):
        if not (in_redis := _forget_results(service, free)):
            tombstones.release(service.database, free)
        found += in_redis
    return found


def _forget_results(service: Service, keys: Collection[str]) -> list[Holder]:
    try:
        results.forget(service.broker, keys)
    except RedisError:
        return [Holder(keys, "Celery's results cannot be cleared, because Redis is not available")]
    return []


def wait_for(service: Service, keys: Collection[str]) -> list[str]:
    """Do what this process can, and wait briefly for the workers. Returns what is still pending, and why."""
    _forget_results(service, keys)
    for extension in extensions_of(service):
        with suppress(Problem):  # What it could not do is pending.
            extension.after_erasure(service)
    return wait_for_workers(service, lambda: release(service, keys))


def wait_for_workers(service: Service, look: Callable[[], list[Holder]]) -> list[str]:
    """Poll `look` until no holder is left that a running worker can clear, or time is up. Returns what is pending."""
    ends = monotonic() + service.timing.erasure_wait
    while True:
        found = look()
        queues = {one.queue for one in found if one.queue}
        try:
            served = service.heartbeats.served(queues) if queues else set()
        except Outage:
            return [one.text for one in found]
        if not served or monotonic() >= ends:  # With no worker, waiting cannot help.
            unserved = {queue: f"; no worker serves the queue {queue}" for queue in queues - served}
            return [one.text + unserved.get(one.queue or "", "") for one in found]
        sleep(0.1)
