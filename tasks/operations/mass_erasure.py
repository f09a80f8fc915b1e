"""Erasing many people with one command: a group, or everyone who is inactive.

Until its release, each tombstone records the mass erasure that it is part of, so a second run can resume the first.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic, sleep
from typing import Any, NotRequired, cast

from models.quantities import counted
from tasks.audit import actions
from tasks.db.errors import Busy, Outage, Problem
from tasks.journal import aliases, tombstones
from tasks.operations import erasure, membership, pending_erasures, readmission
from tasks.operations.inactivity import INACTIVITY, Search
from tasks.operations.removal import Removal, without_ids
from tasks.queries import groups
from tasks.runtime.service import Service


class MassErasure(erasure.Erasure):
    people: int  # People whose erasure this run began.
    resumed: int  # People whose erasure an earlier run had begun and not completed.
    unfinished: NotRequired[list[str]]  # The keys that still have events or rows.


def of_group(service: Service, group: str, people: Sequence[str]) -> MassErasure:
    """Erase the `people` that the operator confirmed, if they are still members. Newer members are not erased."""
    warnings = list[str]()

    def begin(alone: Service) -> list[str]:
        now, merged = set(membership.current(alone, group)), aliases.of_keys(alone.database, people)
        shown = set(map(merged.resolved, people))
        if left := len(shown - now):
            warnings.append(f"{left:,} of those who were counted are no longer members, and were left alone")
        if joined := len(now - shown):
            warnings.append(f"{joined:,} joined after the count, and were not erased; run this again")
        # A member whose own erasure is stuck is not counted, but the group is not gone while they have rows.
        left_out = set(groups.members(alone, alone.database, group)) - now
        unfinished = left_out.intersection(tombstones.unfinished(alone.database))
        stuck = {key for member in unfinished for key in tombstones.of_person(alone.database, member)}
        erasure.leave_tombstone(alone, *(chosen := sorted(now & shown)), *stuck, part_of=group)
        return chosen

    return _erase(service, group, begin, warnings, group=group, people=len(people))


def of_inactive(search: Search, people: Sequence[str], days: float) -> MassErasure:
    """Erase the `people` that the operator confirmed, if they are still inactive."""
    warnings = list[str]()

    def begin(alone: Service) -> list[str]:
        if spared := len(people) - len(chosen := replace(search, service=alone).leave_tombstones(people)):
            warnings.append(f"{spared:,} of those who were counted are no longer inactive, and were left alone")
        return chosen

    return _erase(search.service, INACTIVITY, begin, warnings, inactive_days=days, people=len(people))


def begun(service: Service, part_of: str) -> int:
    """How many people an earlier run began to erase who are not gone yet."""
    return len(set(tombstones.part_of(service.database, part_of).values()))


def _erase(
    service: Service, part_of: str, begin: Callable[[Service], list[str]], warnings: list[str], **details: Any
) -> MassErasure:
    with actions.recording(service, "erase", **details) as entry:
        with _instead_of_the_workers(service) as alone:
            people = begin(alone)
            keys = tombstones.part_of(alone.database, part_of)
            removal = Removal(alone, failure_seconds=10 * service.timing.erasure_lock_wait)
            try:
                removal.run([key for key in tombstones.unfinished(alone.database) if key in keys])
            except Outage as outage:
                raise Outage(f"{erasure.BEGUN}: {without_ids(keys, outage)}") from None
        unfinished = sorted(keys.keys() & tombstones.unfinished(service.database))
        pending = pending_erasures.wait_for(service, keys.keys() - unfinished)
        if unfinished:
            causes = dict.fromkeys(without_ids(keys, error) for error in removal.failures[:10])
            pending.insert(0, "; ".join([f"events or rows of {counted(len(unfinished), 'id')} are left", *causes]))
        try:
            readmission.append_held(service)
        except Problem as problem:
            warnings.append(f"the workers will append the events of those who have come back: {problem}")
        entry.count({"people": len(people), **removal.counts})
        entry.leave_pending(*pending)
    more = {"warnings": warnings + removal.warnings, "pending": pending, "unfinished": unfinished}
    counts = {"people": len(people), "resumed": len(set(keys.values())) - len(people), **removal.counts}
    return cast(MassErasure, counts | {name: found for name, found in more.items() if found})


@contextmanager
def _instead_of_the_workers(service: Service) -> Iterator[Service]:
    """Take the lock under which workers finish erasures.

    An inactive person may return once their erasure ends, so a second process on it could delete their new events.
    """
    ends = monotonic() + service.timing.command_result
    while monotonic() < ends:
        with service.exclusively(erasure.WORKERS_LOCK, idle=60) as alone:
            if alone:
                yield alone
                return
        sleep(0.1)
    raise Busy("another process is still finishing erasures, so this one has not begun; run it again")
