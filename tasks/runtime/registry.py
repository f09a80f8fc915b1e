"""What this process has loaded: projectors, rollups, derived tables, reactions, event types, readers and exports."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from itertools import chain
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any, cast

from models.errors import BadDeclaration
from models.events.envelope import Event
from models.events.parsing import Parser
from models.events.readers import Reader
from models.projection import lineage
from models.projection.derived import Derived
from models.projection.exports import Export
from models.projection.group import Group, Shared, why_not_shared
from models.projection.live import Live
from models.projection.projector import Projector, not_its_row
from models.projection.reactions import Mirror, Notify
from models.projection.rollup import Rollup
from models.projection.row import Table
from projections_cli import name_clash
from tasks.db.errors import NotFound, Problem
from tasks.runtime.manifest import Feeder, Manifest
from tasks.runtime.settings import EngineSettings
from tasks.runtime.wakeups import MAINTENANCE_QUEUE

Maker = Projector | Rollup | Derived  # Whatever declares and fills a table.


class Registry:
    def __init__(
        self, declared: Iterable[Any], extensions: Sequence[Manifest] = (), settings: EngineSettings | None = None
    ) -> None:
        settings = settings or EngineSettings.model_construct()
        built_in_exports = [export for one in extensions for export in one.exports]
        feeders = [feeder for one in extensions for feeder in one.feeders]
        unique = {id(thing): thing for thing in chain[Any](built_in_exports, declared, feeders)}.values()
        projectors = [thing for thing in unique if isinstance(thing, Projector)]
        live = [thing for thing in unique if isinstance(thing, Live)]
        exports = [thing for thing in unique if isinstance(thing, Export)]
        rollups = [thing for thing in unique if isinstance(thing, Rollup)]
        derived = [thing for thing in unique if isinstance(thing, Derived)]
        reactions = [thing for thing in unique if isinstance(thing, Mirror | Notify)]
        folding: list[Projector | Live[Any]] = [*projectors, *live]
        if idle := [one.name for one in folding if not one.folds and not isinstance(one, Feeder)]:
            raise Problem(f"the projector {idle[0]} has no fold; put its `on` decorator above a function")
        handled = [kind for projector in folding for kind in projector.folds if kind is not Event]
        event_classes = list(dict.fromkeys((*handled, *filter(_is_own_event_type, unique))))
        reserved = [
            MAINTENANCE_QUEUE,
            *(one.queue for one in extensions if one.queue),
            *(one.name for one in reactions),
            *(one.name for one in derived),
        ]
        _check_distinct("projectors or queues", [*(projector.name for projector in folding), *reserved])
        _check_distinct("projectors or rollups", [*(one.name for one in folding), *(one.name for one in rollups)])
        makers: list[Maker] = [*projectors, *rollups, *derived]
        self.tables = [table for one in makers for table in one.tables]
        self._makers = {table: one for one in makers for table in one.tables}
        views = [view for one in makers for view in one.views.items()]
        _check_one_writer(projectors)
        _check_distinct("tables or views", [*(table.name for table in self.tables), *(name for name, _ in views)])
        _check_distinct("exports' sources", [export.source for export in exports])
        _check_distinct("tables in BigQuery", [name for one in exports for name in (one.table, one.view) if name])
        for one in makers:
            _check_access(one)
        self.extensions = extensions
        self.projectors = {projector.name: projector for projector in projectors}
        self.live: dict[str, Live[Any]] = {projector.name: projector for projector in live}
        self.views = dict(views)
        self.relations = {*(table.name for table in self.tables), *self.views}
        self.reactions = {reaction.name: reaction for reaction in reactions}
        for reaction in reactions:
            self.maker(reaction.source)
        self.queues = [*self.projectors, *reserved]
        self.after_dead_letter = [work for one in extensions for work in one.after_dead_letter]
        try:
            self.makers = self._upstream(makers)  # Each comes after its inputs.
            self.exports = {export.source: export.without_personal(self.tables) for export in exports}
            for follower in chain[Derived | Mirror | Notify](derived, reactions):
                follower.source.check_key_for(follower.name)
            readers = [thing for thing in unique if isinstance(thing, Reader)]
            self.parser = Parser(event_classes, readers, settings.event_type_prefixes, settings.calendar)
        except BadDeclaration as error:
            raise Problem(str(error)) from None
        self.rollups = {one.name: one for one in self.makers if isinstance(one, Rollup)}
        self.derived = {one.name: one for one in self.makers if isinstance(one, Derived)}
        self.event_types = frozenset(self.parser.codec.classes)
        self._add_sharing([thing for thing in unique if isinstance(thing, Group | Shared)])

    def _add_sharing(self, declared: list[Group | Shared]) -> None:
        """Record and check the declarations that let others than its owner read a row."""
        if unknown := {name for one in declared for name in one.tables or ()} - self.relations:
            raise Problem(f"a Group or Shared names {min(unknown)}, but no loaded module has that table or view")
        self.shared = dict[str, frozenset[str]]()  # Each shared relation, with the personal columns that it may show.
        for maker in self.makers:
            own = [*maker.views, *(table.name for table in maker.tables)]
            self.shared |= {name: frozenset() for name in own if maker.shared is True or name in (maker.shared or ())}
        for one in (one for one in declared if isinstance(one, Shared)):
            self.shared |= {name: one.personal.union(self.shared.get(name, ())) for name in one.tables}
        for table in self.tables:
            if not table.personal <= self.shared.get(table.name, table.personal):
                raise Problem(why_not_shared(table.name, table.personal))
        groups = [one for one in declared if isinstance(one, Group)]
        _check_distinct("groups", [one.name for one in groups])
        self.groups = {one.name: one for one in groups}
        self.personal_columns = frozenset(name for table in self.tables for name in table.personal)
        try:
            for group in groups:
                group.check(self.upstream(group.table), self.personal_columns)
                group.check_listed(table for table in self.tables if table.name not in self.shared)
        except BadDeclaration as error:
            raise Problem(str(error)) from None

    def projector(self, name: str) -> Projector:
        if name in self.live:
            raise Problem(f"{name} is a live projector: it has no queue, checkpoint or rows")
        for kind, names in (("reaction", self.reactions), ("rollup", self.rollups), ("derived table", self.derived)):
            if name in names:
                raise Problem(f"{name} is a {kind}, not a projector")
        if name not in self.projectors:
            raise NotFound(f"there is no projector {name!r}; there are {', '.join([*self.projectors, *self.derived])}")
        return self.projectors[name]

    def maker(self, table: Table) -> Maker:
        if table not in self._makers:
            raise Problem(
                f"a group, rollup, derived table or reaction is declared on {table.row.__name__}, which no loaded "
                "projector writes; add its module to PROJECTOR_MODULES, or for a built-in row set LEARNING_MODELS=true"
            )
        return self._makers[table]

    def writer(self, table: Table) -> Projector | Derived:
        """The projector or derived table whose transactions change the table. A rollup changes with its source."""
        return self.writer(maker.source) if isinstance(maker := self.maker(table), Rollup) else maker

    def upstream(self, table: Table) -> list[Maker]:
        """The table's maker and every maker that it is built on, each after its inputs."""
        return self._upstream([self.maker(table)])

    def _upstream(self, makers: Iterable[Maker]) -> list[Maker]:
        return cast(list[Maker], lineage.upstream(makers, self.maker))

    def downstream(self, table: Table) -> list[Table]:
        """The table and every table that is built on it."""
        found = [table]
        for maker in self.makers:
            found += maker.tables if any(one in found for one in maker.inputs) else ()
        return found

    def changing_with(self, tables: Iterable[Table]) -> set[Table]:
        """These tables, and the rollups that change when they are written."""
        found = set(tables)
        for rollup in self.rollups.values():
            found.update(rollup.tables if rollup.source in found else ())
        return found

    def rollups_of(self, writer: Projector | Derived) -> list[Rollup]:
        """The rollups that change in the writer's transactions, each after its source."""
        return [rollup for rollup in self.rollups.values() if self.writer(rollup.source) is writer]

    def with_rows(self) -> list[Projector]:
        """The projectors that can be refolded."""
        return [projector for projector in self.projectors.values() if projector.tables]

    def writers(self, names: Iterable[str] = ()) -> list[Projector | Derived]:
        """The named projectors and derived tables, or all that have rows. A rollup's name stands for its writer."""
        built: dict[str, Rollup | Derived] = {**self.rollups, **self.derived}
        named = {self.writer(built[name].table) if name in built else self.projector(name) for name in names}
        if feeders := [one.name for one in named if not one.tables]:
            raise Problem(f"{feeders[0]} keeps no rows, so it cannot be rebuilt or verified")
        return [
            one
            for one in chain[Projector | Derived](self.with_rows(), self.derived.values())
            if one in named or not named
        ]


def _check_distinct(what: str, names: list[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise Problem(f"two {what} are named {repeated[0]}; rename one")


def _check_one_writer(projectors: Iterable[Projector]) -> None:
    writers: dict[Table, Projector] = {}
    for projector in projectors:
        for table in projector.tables:
            if (first := writers.setdefault(table, projector)) is not projector:
                raise Problem(not_its_row(projector.name, table, first.name))


def _check_access(declarer: Maker) -> None:
    own = [*declarer.views, *(table.name for table in declarer.tables), declarer.name]
    shared = declarer.shared
    if not (isinstance(shared, bool) or (isinstance(shared, list | tuple | set) and all(one in own for one in shared))):
        raise Problem(f"{declarer.name}: shared must be True, or a list of its own tables and views")
    keys = declarer.view_keys
    if not isinstance(keys, Mapping) or any(name not in declarer.views or isinstance(keys[name], str) for name in keys):
        raise Problem(f'{declarer.name}: write view_keys={{"one_of_its_views": ["user_id", "week"]}}')


def load_registry(
    modules: Iterable[str], extensions: Sequence[Manifest], settings: EngineSettings | None = None
) -> Registry:
    declared = [thing for name in modules for thing in vars(_load(name)).values()]
    return Registry(declared, extensions, settings)


def _load(name: str) -> ModuleType:
    """Import a module from the path or the working directory, or a .py file."""
    path = Path(name).absolute()
    folder, module = (path.parent, path.stem) if name.endswith(".py") else (Path.cwd(), name)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        loaded = import_module(module)
    except (Exception, SystemExit) as error:
        clash = name_clash(folder=folder) if isinstance(error, ImportError | AttributeError) else None
        hint = f". Note that {clash}" if clash else ""
        raise Problem(f"PROJECTOR_MODULES: {name} cannot be loaded: {_located(error)}{hint}") from None
    if name.endswith(".py") and Path(loaded.__file__ or "").resolve() != path.resolve():
        raise Problem(f"PROJECTOR_MODULES: another module is already called {module}; rename {name}")
    if not any(map(_is_declaration, vars(loaded).values())):
        raise Problem(f"PROJECTOR_MODULES: {name} has no projector, event type or other declaration at its top level")
    return loaded


def _is_declaration(thing: Any) -> bool:
    kinds = (Maker, Live, Mirror, Notify, Export, Reader, Group, Shared)
    return isinstance(thing, kinds) or _is_own_event_type(thing)


def _is_own_event_type(thing: Any) -> bool:
    """Importing an event type from `models` does not declare it; a fold that handles it does."""
    return isinstance(thing, type) and issubclass(thing, Event) and not thing.__module__.startswith("models.")


def _located(error: BaseException) -> str:
    """The error with the module's line that raised it, in place of a traceback."""
    lines = [frame for frame in extract_tb(error.__traceback__) if frame.name == "<module>"]
    text = str(error) if isinstance(error, BadDeclaration) else f"{type(error).__name__}: {error}"
    return f"{text} ({Path(lines[-1].filename).name}, line {lines[-1].lineno})" if lines else text
