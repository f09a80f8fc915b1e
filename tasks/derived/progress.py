"""Which derived tables have not yet followed the changes made up to a given time, for one key or for all.

An entry inherits the time of the change that started its chain. So one snapshot covers a whole chain, and later changes
do not prolong a wait.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from models.projection.derived import Derived
from models.projection.projector import Projector
from models.projection.row import Table
from tasks.db.prepared import Frequent
from tasks.derived import failed, owed, records, sources
from tasks.derived.owed import SOURCE
from tasks.runtime.service import Service

_KEY = "%(key)s::text"


class Behind(NamedTuple):
    name: str
    is_owed: bool
    has_failed: bool
    is_paused: bool | None  # None if it is not deployed.


def _is_kind_of(table: Table, key: str | None) -> bool:
    return key is not None and table.is_owned and key.startswith(table.prefix)


def _owed(derived: Derived, key: str | None) -> Iterator[str]:
    """SQL conditions for pending work. If the key owns source rows, only those rows and their lookups count."""
    source = derived.source
    for number, table in enumerate(derived.inputs):
        condition = f"input = {number} AND since <= coalesce(%(by)s::timestamptz, now())"
        if _is_kind_of(source, key) and number == SOURCE:
            condition += f" AND ordering_key = {_KEY}"
        elif _is_kind_of(source, key):
            own = f"""SELECT FROM "{source.name}" WHERE "{source.owner}" = %(id)s::text"""
            condition += f""" AND EXISTS ({own} AND {sources.looks_up(table, '"Owed".key')} OFFSET 0)"""
        yield owed.exists(derived.name, condition)


def behind(service: Service, key: str | None, by: datetime | None) -> tuple[datetime | None, list[Behind]]:
    """Returns `by`, which defaults to now, and the tables that are behind it. A fill counts only if `key` is None."""
    if not (tables := service.registry.derived.values()):
        return None, []
    parts = []
    for derived in tables:
        unfilled = [] if key else [records.IS_UNFILLED.format(derived.name)]
        parts.append(" OR ".join([*_owed(derived, key), *unfilled]))
        parts.append(failed.exists(derived.name, key and _KEY))
        parts.append(records.IS_PAUSED % f"'{derived.name}'")
    asked = {"by": by, "key": key, "id": key and key.partition(":")[2]}
    now, *found = service.database.row(Frequent(f"SELECT now(), {', '.join(parts)}"), asked)
    states = map(Behind, (one.name for one in tables), found[::3], found[1::3], found[2::3])
    left = [one for one in states if one.is_owed or one.has_failed]
    moving = {one.name for one in left if one.is_owed}
    return by or now, [one for one in left if one.is_owed or not _is_fed_by(service, one.name, moving)]


def _is_fed_by(service: Service, name: str, others: set[str]) -> bool:
    """Whether one of `others` is upstream of the table. A change on its way from there may resolve a failure."""
    return any(one.name in others for one in service.registry.upstream(service.registry.derived[name].table))


def shared_inputs(service: Service, key: str) -> list[Projector]:
    """The projectors whose events of other keys can change this key's derived rows, through a lookup."""
    found = (
        maker
        for derived in service.registry.derived.values()
        if _is_kind_of(derived.source, key)
        for table in derived.inputs[1:]
        if not (_is_kind_of(table, key) and table.owner == derived.source.owner)
        for maker in service.registry.upstream(table)
    )
    return [maker for maker in dict.fromkeys(found) if isinstance(maker, Projector)]
