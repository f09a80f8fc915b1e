"""The one place where the service is wired together."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from redis import BlockingConnectionPool, Redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tasks.database import Database
from tasks.errors import Problem
from tasks.presence import Presence
from tasks.registry import load_registry
from tasks.service import Service
from tasks.settings import Settings, load_settings
from workers.broker import Broker

_REDIS_SECONDS = 1.5


def connect(settings: Settings) -> Service:
    """Connections are made when they are first needed."""
    database = Database(settings.database, settings.database_max_connections, settings.frozen_after_seconds)
    redis = _redis(settings.broker, settings)
    return Service(
        settings=settings,
        registry=load_registry(settings),
        database=database,
        wake=Broker(settings, redis).wake,
        presence=Presence(redis),
        cache=redis if settings.cache == settings.broker else _redis(settings.cache, settings),
    )


def _redis(url: str, settings: Settings) -> Redis:
    waits = dict.fromkeys(("timeout", "socket_timeout", "socket_connect_timeout"), _REDIS_SECONDS)
    try:
        pool = BlockingConnectionPool.from_url(
            url, max_connections=settings.redis_pool_size, retry=Retry(NoBackoff(), 0), **waits
        )
        pool.connection_class(**pool.connection_kwargs)  # It does not connect, but refuses options it does not know.
    except (ValueError, TypeError):  # Its text may quote the URL.
        raise Problem("a Redis URL cannot be read; write redis://:PASSWORD@HOST:PORT/0, or rediss:// for TLS") from None
    return Redis(connection_pool=pool)


@cache
def service() -> Service:
    """This process's service, from the environment."""
    gc.set_threshold(50_000, 20, 100)  # A batch allocates many objects and hardly any cycles.
    return connect(load_settings())


@cache
def broker() -> Broker:
    return Broker(service().settings, service().presence.broker)


def forget() -> None:
    service.cache_clear()
    broker.cache_clear()


def _after_fork() -> None:
    """A child makes its own connections. It keeps the parent's alive, since closing them would end them for both."""
    if service.cache_info().currsize:
        _inherited.append(service())
    forget()


_inherited: list[Service] = []
os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def exiting_on_problem() -> Iterator[None]:
    """For code that Celery calls, which would print a traceback or carry on."""
    try:
        yield
    except Problem as problem:
        raise SystemExit(f"Error: {problem}") from None
