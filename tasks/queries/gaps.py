"""Gaps in aggregates' versions, each with its ordering key and the rejected messages that would have filled it."""

from tasks.ingest import rejected
from tasks.journal import gaps, lookup
from tasks.runtime.service import Service


class Gap(gaps.Gap):
    ordering_key: str | None  # The key of the event that follows the gap, after merges. None if it is unknown.
    rejected_ids: list[int]  # Only the first few are listed.


def oldest(service: Service, older_than: float, limit: int, offset: int = 0) -> list[Gap]:
    found = gaps.oldest(service.database, older_than, limit, offset)
    events = lookup.identities(service.database, {at for _, at in found if at}, placeholders=True)
    keys = {one.position: one.ordering_key for one in events}
    runs = [(gap["aggregate_id"], gap["missing_from"], gap["missing_to"]) for gap, _ in found]
    causes = rejected.with_versions(service, runs)
    return [
        Gap(**gap, ordering_key=keys.get(at or 0), rejected_ids=ids)
        for (gap, at), ids in zip(found, causes, strict=True)
    ]
