"""Building a Redis client, or Celery's settings, from a `redis://`, `rediss://` or `sentinel://` URL."""

from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from redis import BlockingConnectionPool, Redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import Sentinel

from tasks.db.errors import Problem

_UNREADABLE = (
    "a Redis URL cannot be read; write redis://:PASSWORD@HOST:PORT/0, rediss:// for TLS, "
    "or sentinel://:PASSWORD@HOST:PORT,HOST:PORT/0?master=NAME"
)


class _SentinelUrl(NamedTuple):
    login: str
    addresses: list[str]
    database: int
    master: str
    sentinel_login: dict[str, str]


def _parse_sentinel_url(url: str) -> _SentinelUrl:
    try:
        parts = urlsplit(url)
        (login, at, addresses), options = parts.netloc.rpartition("@"), parse_qs(parts.query.replace("+", "%2B"))
        own = {"password": options["sentinel_password"][0]} if "sentinel_password" in options else {}
        return _SentinelUrl(
            login + at, addresses.split(","), int(parts.path.strip("/") or 0), options["master"][0], own
        )
    except (ValueError, KeyError):
        raise Problem(_UNREADABLE) from None


def client(url: str, pool_size: int, timeout: float) -> Redis:
    options: dict[str, Any] = {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
    }
    try:
        if url.startswith("sentinel:"):
            return _through_sentinels(_parse_sentinel_url(url), options)
        pool = BlockingConnectionPool.from_url(url, max_connections=pool_size, timeout=timeout, **options)
        pool.connection_class(**pool.connection_kwargs)  # Rejects unknown options now, without connecting.
    except (ValueError, TypeError):  # The error's text may quote the URL, with its password.
        raise Problem(_UNREADABLE) from None
    return Redis(connection_pool=pool)


def _through_sentinels(found: _SentinelUrl, options: dict[str, Any]) -> Redis:
    addresses = [(host.strip("[]"), int(port)) for host, _, port in (one.rpartition(":") for one in found.addresses)]
    user, _, password = (unquote(part) or None for part in found.login.removesuffix("@").partition(":"))
    sentinel: Any = Sentinel
    watching = sentinel(addresses, sentinel_kwargs=options | found.sentinel_login, **options)
    primary: Redis = watching.master_for(found.master, db=found.database, username=user, password=password)
    return primary


def for_celery(url: str, timeout: float) -> tuple[str, dict[str, Any]]:
    """The URL in Celery's form, and the transport options that go with it."""
    if url.startswith("sentinel:"):
        found = _parse_sentinel_url(url)
        urls = (f"sentinel://{found.login}{address}/{found.database}" for address in found.addresses)
        return ";".join(urls), {
            "master_name": found.master,
            "sentinel_kwargs": found.sentinel_login | {"socket_timeout": timeout},
        }
    if url.startswith("rediss:") and "ssl_cert_reqs" not in url:
        url += f"{'&' if '?' in url else '?'}ssl_cert_reqs=required"
    return url, {}
