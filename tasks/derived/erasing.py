"""What keeps an erasure or a redaction pending: derived rows that may still contain the removed data."""

from collections.abc import Collection, Iterator
from datetime import datetime

from models.projection.derived import Derived
from tasks.derived import failed, owed, records
from tasks.journal import tombstones
from tasks.projection import sink_letters
from tasks.runtime.extension import Holder
from tasks.runtime.service import Service


def holders(service: Service, ordering_keys: Collection[str]) -> Iterator[Holder]:
    """The tables that hold up these keys' erasure.

    Each table is checked after its inputs, so a change that moves down a chain meanwhile is still seen.
    """
    database, direct = service.database, dict(owed.holding(service.database, ordering_keys))
    yield from (_recomputing(service, name, held) for name, held in direct.items())
    for name, derived in service.registry.derived.items():
        prefixes = _looked_up(service, derived)
        if not (keys := [key for key in ordering_keys if key.startswith(prefixes)]):
            continue
        times, oldest = tombstones.times(database, keys), owed.oldest(database, name)
        behind = {key for key, (_, finished) in times.items() if oldest and oldest <= finished}
        if held := behind.difference(direct.get(name, ())):
            yield _recomputing(service, name, held)
        failed_at = sink_letters.last_failure(database, name)
        if held := {key for key, (started, _) in times.items() if failed_at and failed_at >= started}:
            cause = f"the derived table {name} has failed on rows that may still contain the erased data"
            yield Holder(held, f"{cause}; retry or discard them, see `projections dlq list --projector {name}`")


def behind_on(service: Service, ordering_keys: Collection[str], by: datetime) -> Iterator[Holder]:
    """The tables that have not followed these keys' changes up to `by`. The order of checks is as in `holders`."""
    database = service.database
    for name, derived in service.registry.derived.items():
        held = set(dict(owed.holding(database, ordering_keys)).get(name, ()))
        if (prefixes := _looked_up(service, derived)) and owed.any_before(database, name, by):
            held.update(key for key in ordering_keys if key.startswith(prefixes))
        if held:
            yield _recomputing(service, name, held, "these keys' rows")
        elif held := failed.ordering_keys(database, [name]).intersection(ordering_keys):
            cause = f"the derived table {name} has failed on these keys' rows, and keeps the earlier ones"
            yield Holder(held, f"{cause}; see `projections dlq list --projector {name}`")


def _looked_up(service: Service, derived: Derived) -> tuple[str, ...]:
    """The kinds of ordering key, as prefixes, whose rows reach this table through a lookup from another kind."""
    links = (one for one in service.registry.upstream(derived.table) if isinstance(one, Derived))
    return tuple(
        table.prefix
        for one in links
        for table in one.inputs[1:]
        if table.is_owned and table.prefix != one.source.prefix
    )


def _recomputing(
    service: Service, name: str, keys: Collection[str], rows: str = "the rows that looked up the erased rows"
) -> Holder:
    holder = Holder(keys, f"the derived table {name} has yet to recompute {rows}")
    if (record := records.of(service.database, name)) is None:
        holder.cause += ", but it was dropped; run `projections migrate`"
    elif record.paused:
        holder.cause += f", but it is paused; run `projections resume {name}`"
    elif name not in service.registry.derived:
        holder.cause += ", but it is not declared here; deploy it, or drop it"
    else:
        holder.queue = name
    return holder
