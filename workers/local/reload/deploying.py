"""The first step of a reload, while the old code still runs: try the new folds, and make the schema fit."""

import inspect
import logging
import sys
from functools import partial
from pathlib import Path

from models.projection.projector import Projector
from tasks.db import migrations
from tasks.db.errors import Problem
from tasks.deploy import plan, registration
from tasks.deploy.migrate import migrate
from tasks.journal import lookup
from tasks.operations.reread import reread
from tasks.projection import projector_state
from tasks.projection.parking import Failure
from tasks.refold import rebuild_jobs
from tasks.runtime.service import Service
from workers.local.reload.leftovers import drop_leftovers, read_models

log = logging.getLogger(__package__)

REBUILDING = "Rebuilding %s, as %s"


def deploy(service: Service, *, try_folds: bool) -> None:
    if try_folds and migrations.up_to_date(service.database):
        _try_folds(service)
    before = read_models(service.database)
    migrate(service, adopt_calendar=True, first=partial(drop_leftovers, service))
    if dropped := before.keys() - read_models(service.database).keys():
        log.warning("Dropped %s, which no module in PROJECTOR_MODULES declares", ", ".join(sorted(dropped)))
    for projector in service.registry.with_rows():
        with service.database.transaction() as tx:
            if (
                projector_state.of(tx, projector.name).version > projector.version
            ):  # The user has undone a raise of the version.
                rebuild_jobs.adopt_version(service, tx, projector)
    registration.take_over(service, service.registry.queues)
    for name, state in projector_state.of_all(service.database).items():
        if state.rebuild_owed:
            log.info(REBUILDING, name, state.rebuild_owed)


def own_projectors(service: Service) -> list[Projector]:
    """The user's projectors, without the built-in ones. The most recently saved comes first."""

    def saved_at(projector: Projector) -> float:
        modules = {fold.function.__module__ for folds in projector.folds.values() for fold in folds}
        files = (sys.modules[name].__file__ for name in modules if not name.startswith("models.learning."))
        return max((Path(file).stat().st_mtime for file in files if file), default=0)

    return sorted(filter(saved_at, service.registry.with_rows()), key=saved_at, reverse=True)


def _try_folds(service: Service) -> None:
    """Refuse an edit whose folds fail on stored events, unless a changed reader is about to rewrite those events."""
    for projector in own_projectors(service):
        if failure := plan.first_new_failure(service, projector):
            if reread(service, apply=False).changed:
                return
            raise Problem(
                f"{projector.name} fails on the stored event at position {failure.position} with "
                f"{_described(service, failure)}. To apply the edit anyway and park such keys, start `up` again"
            )


def _described(service: Service, failure: Failure) -> str:
    """Describe a failure. The error's text may contain user data, so it is included only on a terminal."""
    error, where = failure.error if sys.stderr.isatty() else failure.error.partition(":")[0], failure.where
    if not where and (event := lookup.at(service.database, failure.position)):
        kind = service.registry.parser.codec.classes.get(event.event_type)
        if kind and not kind.__module__.startswith("models."):
            where = f" ({Path(inspect.getfile(kind)).name}, line {inspect.getsourcelines(kind)[1]})"
    return error + where
