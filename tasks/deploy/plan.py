"""What deploying this process's code would do to the database. It writes nothing, so it works on a replica."""

from collections import ChainMap
from collections.abc import Generator, Iterator, Mapping, Sized
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from models.events.calendar import Calendar
from models.projection.changes import Change
from models.projection.derived import Derived
from models.projection.projector import Projector
from models.projection.row import Table
from tasks.db import catalog, migrations, row_tables, rows, schema_changes, search_path, views
from tasks.db.database import Parameters, Statements
from tasks.db.errors import Problem
from tasks.db.schema_changes import statements_on
from tasks.deploy import implied_indexes, misfits
from tasks.deploy.migrate import trigger_steps
from tasks.derived import checking, deployment, records, sources
from tasks.journal import entries, lookup, merges, survey
from tasks.operations import verification
from tasks.projection import calendar, checkpoints, columns, projector_state, reconcile, rollups
from tasks.projection.fold_watchdog import Watchdog, idle_limit
from tasks.projection.from_scratch import Refold
from tasks.projection.parking import Failure
from tasks.projection.projector_state import State
from tasks.refold import chunks, rebuild_jobs
from tasks.runtime.service import Service

SAMPLED_CHUNKS, CHUNK_EVENTS = 10, 2000
_EXAMPLES, _FAILURES = 3, 10


@dataclass
class TablePlan:
    appear: int = 0
    change: int = 0
    go: int = 0
    examples: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class ProjectorPlan:
    rebuild: str | None  # Why the deploy will start a rebuild, if it will.
    keys: int = 0
    whole: bool = True  # Whether every key was folded, rather than a sample.
    tables: dict[str, TablePlan] = field(default_factory=dict)
    failing_keys: int = 0
    failures: list[dict[str, Any]] = field(default_factory=list)  # The first few.
    changing_inputs: list[str] = field(default_factory=list)  # A derived table's inputs that the deploy will change.

    @property
    def leaves_wrong_rows(self) -> bool:
        return not self.rebuild and any(table.examples for table in self.tables.values())


@dataclass
class Plan:
    schema: list[str] = field(default_factory=list)
    left_behind: list[str] = field(default_factory=list)  # Tables and columns that nothing will keep up to date.
    obstacles: list[str] = field(default_factory=list)  # What will stop the deploy, or kept this plan from folding.
    projectors: dict[str, ProjectorPlan] = field(default_factory=dict)
    derived: dict[str, ProjectorPlan] = field(default_factory=dict)  # Here `keys` counts source rows.

    @property
    def planned(self) -> dict[str, ProjectorPlan]:
        return self.projectors | self.derived


class _AsMigrated(Statements):
    """Runs queries as if the tables had their new columns. `shadows` has a WITH query to stand in for each table."""

    def __init__(self, tx: Statements, shadows: Mapping[str, str]) -> None:
        self._tx, self._shadows = tx, shadows

    def run(self, sql: str, parameters: Parameters = None) -> Any:
        used = [f'"{name}" AS ({query})' for name, query in self._shadows.items() if f'FROM "{name}"' in sql]
        return self._tx.run(f"WITH {', '.join(used)} {sql}" if used else sql, parameters)


def plan(service: Service, *, everything: bool = False) -> Plan:
    found, database = Plan(), service.database
    if not (current := migrations.up_to_date(database)):
        found.schema.append("run the engine's new migrations")
        found.obstacles.append(
            "no rows were compared, as that needs the engine's migrations; run `projections migrate`"
        )
    with schema_changes.connected(database) as connection:
        schema_changes.statements_on(connection).limit_lock_waits(database.lock_wait)
        makers = [one for one in service.registry.makers if one.tables]
        shadows = {one.name: _plan_schema(connection, one.tables, one.views, found) for one in makers}
        found.schema += map(_index_step, implied_indexes.missing(service, statements_on(connection)))
        for rollup in service.registry.rollups.values():
            found.schema += rollups.index_steps(service, statements_on(connection), rollup).values()
        try:
            search_path.check_for_migration(statements_on(connection))
            found.schema += [words for words, _ in trigger_steps(service, connection)] if current else []
        except Problem as refusal:
            found.obstacles.append(f"`migrate` will refuse: {refusal}")
    found.obstacles += (f"`migrate` will fail: {cause}" for cause in _misfits(service, shadows, current) if cause)
    if not current:
        return found
    if (recorded := calendar.recorded(database)) != service.settings.calendar:
        found.obstacles.append(f"the database has {recorded}, so `migrate` needs --adopt-calendar")
    for projector in service.registry.with_rows():
        if (state := projector_state.of(database, projector.name)).version > projector.version:
            found.obstacles.append(
                f"{projector.name} is at version {state.version}, so it needs `projections rebuild --adopt`"
            )
        declared = {table.name for table in projector.tables}
        found.left_behind += set(state.existing_tables) - declared
        if (own := shadows[projector.name]) is not None:
            found.projectors[projector.name] = ProjectorPlan(_why_rebuilt(service, projector, state, recorded))
            list(_compare_chunks(service, projector, own, found.projectors[projector.name], everything))
    found.left_behind += records.of_all(database).keys() - service.registry.derived.keys()
    for derived in service.registry.derived.values() if None not in shadows.values() else ():
        _plan_derived(service, derived, ChainMap(*filter(None, shadows.values())), found, everything)
    for name in {one["projector"] for one in rebuild_jobs.progress(database)} & found.projectors.keys():
        if found.projectors[name].leaves_wrong_rows:
            found.obstacles.append(f"{name} is being rebuilt, which may explain its differences; plan again afterwards")
    found.left_behind.sort()
    return found


def _misfits(service: Service, shadows: Mapping[str, dict[str, str] | None], current: bool) -> Iterator[str | None]:
    """For each index to build and each rollup to fill: why that will fail, or None."""
    database, registry = service.database, service.registry
    tables = {one.name: one.tables for one in registry.makers}
    to_fill = (
        {*rollups.unkept(service, database), *rollups.unfilled(service, database)} if current else registry.rollups
    )
    for name, own in shadows.items():
        for table in tables[name] if own is not None else ():
            query = (own or {}).get(table.name)
            for index in row_tables.missing_indexes(table, catalog.read(database, [table.name]).get(table.name)):
                yield misfits.of_index(service, index, query)
            for rollup in registry.rollups.values():
                if rollup.source is table and rollup.name in to_fill:
                    yield misfits.of_rollup(service, rollup, query)


def _why_rebuilt(service: Service, projector: Projector, state: State, recorded: Calendar | None) -> str | None:
    if not (version := state.version):
        return "it is new, and will fold the whole journal"
    if version != projector.version:
        return f"its version goes from {version} to {projector.version}"
    if recorded != service.settings.calendar:
        return "the calendar changes"
    kept, missing = state.kept_columns(projector), columns.missing(service.database, [projector])
    if new := (projector.columns - kept) | missing[projector]:
        return f"it has the new {'columns' if len(new) > 1 else 'column'} {columns.listed(new)}"
    return None


def _plan_schema(
    connection: sa.Connection, tables: list[Table], queries: Mapping[str, str], found: Plan
) -> dict[str, str] | None:
    """Add the tables' changes to `found`. Return the queries for `_AsMigrated`, or None if `migrate` will refuse."""
    try:
        stored = catalog.read(statements_on(connection), (table.name for table in tables))
        found.schema += _schema_changes(connection, tables, queries, stored)
    except Problem as refusal:
        found.obstacles.append(f"`migrate` will refuse: {refusal}")
        return None
    for table in (one for one in tables if one.name in stored):
        unknown = stored[table.name].columns.keys() - {column.name for column in table.columns}
        found.left_behind += (f"{table.name}.{name}" for name in unknown)
    return {
        one.name: query for one in tables if (query := row_tables.as_migrated(connection, one, stored.get(one.name)))
    }


def _schema_changes(
    connection: sa.Connection, tables: list[Table], queries: Mapping[str, str], stored: Mapping[str, catalog.Stored]
) -> Iterator[str]:
    for table in tables:
        yield from (words for words, _ in row_tables.steps(connection, table, stored.get(table.name)))
        yield from map(_index_step, row_tables.missing_indexes(table, stored.get(table.name)))
    stored_views = catalog.read(statements_on(connection), queries)
    for name, query in queries.items():
        if name not in stored_views:
            yield f"create the view {name}"
        elif not views.seems_unchanged(connection, name, query):
            yield f"replace the view {name}"


def _index_step(index: row_tables.Index) -> str:
    return f"build the index {index.name}, which blocks writes to {index.table.name} meanwhile"


def _plan_derived(
    service: Service, derived: Derived, shadows: Mapping[str, str], found: Plan, everything: bool
) -> None:
    database, record = service.database, records.of(service.database, derived.name)
    reason = deployment.why_filled(service, database, derived, record)
    reason = reason or (record and records.changes(service, derived, record).get("calendar")) or None
    parts = sources.spans(_AsMigrated(database, shadows), derived, CHUNK_EVENTS)
    stride = _sampling_stride(parts, everything)
    changing = {*rollups.unkept(service, database), *(name for name, one in found.planned.items() if one.rebuild)}
    own = found.derived[derived.name] = ProjectorPlan(reason, whole=stride == 1, tables={derived.name: TablePlan()})
    own.changing_inputs = [one.name for one in service.registry.upstream(derived.table) if one.name in changing]
    for span in parts[::stride]:
        for source_keys in checking.pages(_AsMigrated(database, shadows), derived, span):
            with database.transaction(snapshot=True) as tx:
                checked = checking.compare(service, _AsMigrated(tx, shadows), derived, source_keys)
            _fail_refused_values(derived, checked)
            own.keys += checked.count
            own.failing_keys += len(checked.failures)
            _count_changes(derived.name, [change for changes in checked.changes.values() for change in changes], own)
            for key, one in list(checked.failures.items())[: _FAILURES - len(own.failures)]:
                own.failures.append({"ordering_key": one.ordering_key, "key": list(key), "error": one.error})


def _fail_refused_values(derived: Derived, checked: checking.Checked) -> None:
    for key, changes in list(checked.changes.items()):
        if refused := next(rows.refused_values(derived.table, [one.after for one in changes if one.after]), None):
            checked.failures[key] = Failure.of(derived.source.ordering_key(key), 0, refused[1])
            del checked.changes[key]


def _sampling_stride(parts: Sized, everything: bool) -> int:
    return 1 if everything else -(-len(parts) // SAMPLED_CHUNKS)


def _count_changes(name: str, changes: list[Change], found: ProjectorPlan) -> None:
    for one in verification.described(name, reconcile.Outcome(changes=changes)):
        table, kind = found.tables[one["table"]], {"missing": "appear", "changed": "change", "extra": "go"}[one["kind"]]
        setattr(table, kind, count := getattr(table, kind) + 1)
        table.examples += [{"kind": kind, "key": one["key"], "columns": one["columns"]}] if count <= _EXAMPLES else []


def _compare_chunks(
    service: Service, projector: Projector, shadows: dict[str, str], found: ProjectorPlan, everything: bool
) -> Generator[None]:
    """Refold keys in memory and add the differences to `found`. Yields after each page, so a caller can stop early."""
    parts = chunks.plan(service.database, projector, CHUNK_EVENTS)
    stride = _sampling_stride(parts, everything)
    found.whole, found.tables = stride == 1, {table.name: TablePlan() for table in projector.tables}
    watchdog = Watchdog(service, projector)
    with watchdog.running(0):
        for chunk in parts[::stride]:
            for keys in chunks.keys_in(_AsMigrated(service.database, shadows), projector, chunk):
                with (
                    service.database.transaction(snapshot=True, idle=idle_limit(service, projector)) as tx,
                    watchdog.holding(tx),
                ):
                    _compare(_AsMigrated(tx, shadows), Refold(service, projector, watchdog), projector, keys, found)
                yield


def changes_rows(service: Service, writer: Projector | Derived) -> bool:
    """Whether this code fails, or gives rows that differ from the stored rows. Stops at the first difference."""
    database = service.database
    if isinstance(writer, Derived):
        for span in sources.spans(database, writer, CHUNK_EVENTS):
            for source_keys in checking.pages(database, writer, span):
                with database.transaction(snapshot=True) as tx:
                    checked = checking.compare(service, tx, writer, source_keys)
                if checked.failures or any(checked.changes.values()):
                    return True
        return False
    found = ProjectorPlan(None)
    with closing(_compare_chunks(service, writer, {}, found, everything=True)) as groups:
        return any(found.leaves_wrong_rows or found.failing_keys for _ in groups)


def first_new_failure(service: Service, projector: Projector) -> Failure | None:
    """Fold a sample of unparked keys, and return the first failure. It works before the tables are migrated."""
    database, watchdog = service.database, Watchdog(service, projector)
    parts, parked = chunks.plan(database, projector, CHUNK_EVENTS), set(checkpoints.parked_keys(database, projector))
    with watchdog.running(0):
        for chunk in parts[:: _sampling_stride(parts, everything=False)]:
            keys, refold = set(survey.keys_between(database, *chunk, 0)) - parked, Refold(service, projector, watchdog)
            refold.fold(database, dict.fromkeys(keys, entries.head(database)))
            if refold.failures:
                return next(iter(refold.failures.values()))
    return None


def _compare(tx: Statements, refold: Refold, projector: Projector, keys: list[str], found: ProjectorPlan) -> None:
    known = checkpoints.of_lanes(tx, projector)
    through = reconcile.lane_positions(tx, projector, keys) if known else dict.fromkeys(keys, entries.head(tx))
    for key in merges.still_merging(tx, through):
        del through[key]
    refold.fold(tx, through)
    refold.check_values(tx)
    parked = set() if found.rebuild else set(checkpoints.parked_keys(tx, projector))  # Their rows lag until a retry.
    changes = [
        change
        for key, own in refold.compare(rows.load_owned(tx, projector.tables, through), through).items()
        if key not in parked
        for change in own
    ]
    found.keys += len(through)
    found.failing_keys += len(refold.failures)
    _count_changes(projector.name, changes, found)
    for failure in list(refold.failures.values())[: _FAILURES - len(found.failures)]:
        event = lookup.at(tx, failure.position)
        found.failures.append(
            {"ordering_key": failure.ordering_key, "event_id": event and event.event_id, "error": failure.error}
        )
