"""Computing what rollups would hold in their sources' intermediate states, which no trigger sees."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from decimal import localcontext
from typing import Any, NamedTuple

from models.projection.formulas import EXACT, trim_scale
from models.projection.rollup import Rollup
from models.projection.row import Key, Row, Table
from tasks.db import rows
from tasks.db.database import Transaction
from tasks.db.row_tables import listed
from tasks.projection import rollups
from tasks.projection.rollup_sql import Sql
from tasks.runtime.service import Service

Edit = Mapping[Key, Row | None]  # New rows by key. None deletes the row.


class EditSeries(NamedTuple):
    """Some of a table's rows as they are stored, and a series of edits to them."""

    stored: Mapping[Key, Row]
    edits: Sequence[Edit]


def leading_to(service: Service, sources: Collection[Table], wanted: Collection[Table]) -> list[Rollup]:
    """The rollups between these sources and a wanted table, each listed after its own source."""
    found = list[Rollup]()
    for rollup in service.registry.rollups.values():
        changes = rollup.source in sources or any(one.table is rollup.source for one in found)
        if changes and any(table in wanted for table in service.registry.downstream(rollup.table)):
            found.append(rollup)
    return found


def follow(
    service: Service, tx: Transaction, chain: Sequence[Rollup], sources: Mapping[Table, EditSeries]
) -> dict[Table, EditSeries]:
    """Each rollup's edits, one for each edit of the sources. The rollups stay locked until the transaction ends."""
    courses = dict(sources)
    for rollup in chain:
        if rollup.source in courses and rollups.is_deployed(service, tx, rollup):
            rollups.lock_for_writing(service, tx, rollup)
            courses[rollup.table] = _course(service, tx, rollup, courses[rollup.source])
    return {table: course for table, course in courses.items() if table not in sources}


def _course(service: Service, tx: Transaction, rollup: Rollup, source: EditSeries) -> EditSeries:
    now = {key: source.stored.get(key) for edit in source.edits for key in edit}
    groups = {group for edit in (now, *source.edits) for row in edit.values() if (group := _group(rollup, row))}
    if not groups:
        return EditSeries({}, [{} for _ in source.edits])
    members = defaultdict[Key | None, dict[Key, Any]](dict)
    for key, row in now.items():
        members[_group(rollup, row)][key] = row
    stored, edits = rows.load(tx, rollup.table, groups), list[Edit]()
    others = _extremes_without(service, tx, rollup, list(groups), list(now))
    first = {group: rollup.row_of(group, members[group].values()) for group in groups}

    def row_now(group: Key) -> Row | None:
        """The group's row: its stored sums, with the edited rows' old shares replaced by their present shares."""
        own = rollup.row_of(group, members[group].values())
        with localcontext(EXACT):
            for name in rollup.sums:
                rest = getattr(stored.get(group), name, 0) - getattr(first[group], name)
                setattr(own, name, trim_scale(rest + getattr(own, name)))
        for (name, extreme), other in zip(rollup.extremes.items(), others.get(group, ()), strict=True):
            setattr(own, name, extreme.among([other, getattr(own, name)]))
        return None if rollup.exists and not rollup.exists.of(own) else own

    for edit in source.edits:
        changed = set[Key | None]()
        for key, row in edit.items():
            left, joined = _group(rollup, now[key]), _group(rollup, row)
            del members[left][key]
            members[joined][key] = now[key] = row
            changed |= {left, joined}
        edits.append({group: row_now(group) for group in changed if group})
    return EditSeries(stored, edits)


def _group(rollup: Rollup, row: Row | None) -> Key | None:
    return None if row is None else rollup.group_of(row)


def _extremes_without(
    service: Service, tx: Transaction, rollup: Rollup, groups: list[Key], keys: list[Key]
) -> dict[Key, Sequence[Any]]:
    if not rollup.extremes:
        return {}
    table, source = rollup.table, rollup.source
    others = f"({listed(source.key)}) NOT IN (SELECT * FROM {rollups.unnested(keys, source.columns)})"
    found = tx.rows(Sql(service, rollup).extremes_of(rollups.unnested(groups, table.columns), others))
    return dict(zip(groups, found, strict=True))
