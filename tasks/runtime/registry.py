"""The projectors that this process knows: the built-in ones, and those of PROJECTOR_MODULES."""

import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any

import models.projectors
from models.errors import BadDeclaration
from models.event import Event
from models.exports import Export
from models.exports_built_in import EXPORTS
from models.folding import Entry
from models.learning import LEARNING_EVENTS
from models.live import Live
from models.parsing import Parser
from models.projector import Projector
from tasks.bigquery.changes import ANALYTICS, queue_events
from tasks.database import Transaction
from tasks.errors import NotFound, Problem
from tasks.settings import Settings
from tasks.work import BIGQUERY_QUEUE, CACHE_QUEUE, MAINTENANCE_QUEUE


@dataclass(eq=False)
class Sink(Projector):
    """A projector that keeps no rows: it hands every event on, in the lane's transaction. It is never refolded."""

    feed: Callable[[Transaction, Sequence[Entry]], None] = field(kw_only=True)

    @property
    def event_types(self) -> None:
        return None


class Registry:
    def __init__(self, declared: Iterable[Any]) -> None:
        self.declared = list({id(thing): thing for thing in declared}.values())
        projectors = [thing for thing in self.declared if isinstance(thing, Projector)]
        live = [thing for thing in self.declared if isinstance(thing, Live)]
        both: list[Projector | Live[Any]] = [*projectors, *live]
        if idle := [one.name for one in both if not one.folds and not isinstance(one, Sink)]:
            raise Problem(f"the projector {idle[0]} has no fold; put its `on` decorator above a function")
        handled = [kind for projector in both for kind in projector.folds]
        named = [thing for thing in self.declared if isinstance(thing, type) and issubclass(thing, Event)]
        event_classes = [kind for kind in dict.fromkeys((*LEARNING_EVENTS, *handled, *named)) if kind is not Event]
        reserved = [MAINTENANCE_QUEUE, CACHE_QUEUE, BIGQUERY_QUEUE]
        _check_distinct("projectors or queues", [*(projector.name for projector in both), *reserved])
        _check_distinct("event types", [kind.__name__ for kind in event_classes])
        _check_distinct("tables or views", [name for one in projectors for name in _relations(one)])
        exports = [thing for thing in self.declared if isinstance(thing, Export)]
        _check_distinct("exports' sources", [export.source for export in exports])
        _check_distinct("tables in BigQuery", [name for one in exports for name in (one.table, one.view) if name])
        self.exports = {export.source: export for export in exports}
        self.projectors = {projector.name: projector for projector in projectors}
        self.live: dict[str, Live[Any]] = {projector.name: projector for projector in live}
        self.event_types = frozenset(kind.__name__ for kind in event_classes)
        try:
            self.parser = Parser(event_classes)
        except BadDeclaration as error:
            raise Problem(str(error)) from None
        self.queues = [*self.projectors, *reserved]

    def projector(self, name: str) -> Projector:
        if name in self.live:
            raise Problem(f"{name} is a live projector: it has no queue, checkpoint or rows")
        if name not in self.projectors:
            raise NotFound(f"there is no projector {name!r}; there are {', '.join(self.projectors)}")
        return self.projectors[name]

    def with_rows(self, names: Iterable[str] = ()) -> list[Projector]:
        """The named projectors, or all that can be refolded."""
        named = [self.projector(name) for name in dict.fromkeys(names)]
        if sinks := [projector.name for projector in named if not projector.tables]:
            raise Problem(f"{sinks[0]} keeps no rows, so it cannot be rebuilt or verified")
        return named or [projector for projector in self.projectors.values() if projector.tables]


def _relations(projector: Projector) -> list[str]:
    return [*(table.name for table in projector.tables), *projector.views]


def _check_distinct(what: str, names: list[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise Problem(f"two {what} are named {repeated[0]}; rename one")


def load_registry(settings: Settings) -> Registry:
    modules = [*_built_in(), *map(_outside, settings.projector_modules)]
    sinks = [Sink(ANALYTICS, feed=queue_events)] if settings.bq_sync_enabled else []
    return Registry([*EXPORTS, *(thing for module in modules for thing in vars(module).values()), *sinks])


def _built_in() -> Iterator[ModuleType]:
    for module in pkgutil.iter_modules(models.projectors.__path__, f"{models.projectors.__name__}."):
        yield import_module(module.name)


def _outside(name: str) -> ModuleType:
    """A module on the path or in the working directory, or a .py file."""
    path = Path(name).absolute()
    folder, module = (path.parent, path.stem) if name.endswith(".py") else (Path.cwd(), name)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        loaded = import_module(module)
    except Exception as error:
        raise Problem(f"PROJECTOR_MODULES: {name} cannot be loaded: {_located(error)}") from None
    if name.endswith(".py") and Path(loaded.__file__ or "").resolve() != path.resolve():
        raise Problem(f"PROJECTOR_MODULES: another module is already called {module}; rename {name}")
    if not any(map(_is_declaration, vars(loaded).values())):
        raise Problem(f"PROJECTOR_MODULES: {name} has no projector, export or event type at its top level")
    return loaded


def _is_declaration(thing: Any) -> bool:
    return isinstance(thing, Projector | Live | Export) or (isinstance(thing, type) and issubclass(thing, Event))


def _located(error: Exception) -> str:
    """With the last line of a module's own text that was running, in place of a traceback."""
    lines = [frame for frame in extract_tb(error.__traceback__) if frame.name == "<module>"]
    text = str(error) if isinstance(error, BadDeclaration) else f"{type(error).__name__}: {error}"
    return f"{text} ({Path(lines[-1].filename).name}, line {lines[-1].lineno})" if lines else text
