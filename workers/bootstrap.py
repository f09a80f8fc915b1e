"""The one place where the service is wired together."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

from tasks import learning
from tasks.bigquery.extension import BigQuerySync
from tasks.broker import full_disk, urls
from tasks.broker.heartbeats import Heartbeats
from tasks.cache.invalidation import Cache
from tasks.db import search_path
from tasks.db.database import Database
from tasks.db.errors import Problem
from tasks.derived.extension import DerivedTables
from tasks.inbox.extension import Inbox
from tasks.pubsub.extension import PubSubExtension
from tasks.reactions.extension import Reactions
from tasks.runtime import tracing
from tasks.runtime.registry import Registry, load_registry
from tasks.runtime.service import Service
from workers import senders
from workers.fleet.broker import Broker
from workers.settings import Settings, load_settings


def registry_of(settings: Settings) -> Registry:
    cache = Cache(*learning.CACHE_PREFIXES, enabled=_invalidates(settings))
    modules = [learning.MODULE, *settings.projector_modules] if settings.learning_models else settings.projector_modules
    reactions = Reactions(partial(senders.sender, settings))
    extensions = [cache, BigQuerySync(settings), PubSubExtension(settings), DerivedTables(), reactions, Inbox()]
    return load_registry(modules, extensions, settings)


def _invalidates(settings: Settings) -> bool:
    return settings.cache_invalidation and settings.learning_models


def connect(settings: Settings) -> Service:
    """Build a service. Its connections are opened when they are first needed."""
    tracing.tracer()  # A wrong OTEL_ setting should stop the process at its start.
    timing = settings.timing
    database = Database(
        settings.database, settings.database_max_connections, settings.frozen_after_seconds, timing.database
    )
    redis = urls.client(settings.broker, settings.redis_pool_size, timing.redis_timeout)
    registry = registry_of(settings)
    database.on_connect = partial(search_path.check, declared=registry.relations)
    database.on_full_disk = partial(full_disk.record, redis, timing.disk_full)
    return Service(
        settings=settings,
        registry=registry,
        database=database,
        wake=Broker(settings, redis).wake,
        broker=redis,
        heartbeats=Heartbeats(redis, timing.heartbeat_silence, timing.heartbeat_return),
        cache=urls.client(settings.cache, settings.redis_pool_size, timing.redis_timeout)
        if _invalidates(settings) and settings.cache != settings.broker
        else redis,
    )


@cache
def service() -> Service:
    """This process's service, from the environment."""
    return connect(load_settings())


@cache
def broker() -> Broker:
    return Broker(service().settings, service().broker)


def forget() -> None:
    service.cache_clear()
    broker.cache_clear()


def _after_fork() -> None:
    """A child opens its own connections. It never closes the inherited connections, which the parent still uses."""
    if service.cache_info().currsize:
        _inherited.append(service())
    forget()


_inherited: list[Service] = []
os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def exiting_on_problem() -> Iterator[None]:
    """Exit with the message of a `Problem`. In its hooks, Celery would print a traceback or ignore the error."""
    try:
        yield
    except Problem as problem:
        raise SystemExit(f"Error: {problem}") from None
