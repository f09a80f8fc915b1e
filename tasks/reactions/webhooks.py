"""Posting a message as a webhook, signed by the Standard Webhooks scheme. Errors never quote the address or secret."""

import logging
import re
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

import msgspec
import standardwebhooks
import urllib3
from requests.utils import get_environ_proxies, select_proxy
from urllib3.exceptions import HTTPError, InvalidHeader, LocationValueError, ProxyError

from models.projection.reactions import Delivery, Notify, RetryAfter
from tasks.db.errors import Outage, Problem
from tasks.reactions.refusals import Declined, Gone
from tasks.reactions.senders import cause_of

# These statuses are about the receiver or our configuration, and not about the message, so it is retried.
_NOT_ABOUT_THE_MESSAGE = {401, 403, 404, 405, 407, 408, 425, 429}
_MOST_READ, _READ_SECONDS = 65_536, 0.05
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")

_posting = ContextVar("posting", default=False)
for _name in ("urllib3.connection", "urllib3.connectionpool"):  # Their log lines quote the address.
    logging.getLogger(_name).addFilter(lambda _: not _posting.get())


def sender(notify: Notify, url: str, secret: str) -> Callable[[Delivery], None]:
    address = _parsed(url, "the webhook's address cannot be read; write https://HOST/PATH")
    signers, target = [_signer(one) for one in secret.split() or [""]], address._replace(auth=None, fragment=None).url
    pools = _pools(target, maxsize=notify.concurrency, retries=False, timeout=notify.time_limit)
    fixed = urllib3.make_headers(
        user_agent="progress-projection-service", basic_auth=address.auth and unquote(address.auth)
    )

    def send(delivery: Delivery) -> None:
        body, now = msgspec.json.encode(delivery.body), datetime.now(UTC)
        headers = fixed | {
            **delivery.trace_headers,
            "content-type": "application/json",
            "webhook-id": delivery.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signer.sign(delivery.id, now, body.decode()) for signer in signers),
        }
        before = _posting.set(True)
        try:
            answer = pools.urlopen("POST", target, body=body, headers=headers, redirect=False, preload_content=False)
        except Exception as error:
            party = "proxy" if isinstance(error, ProxyError) else "receiver"
            raise Outage(f"the {party} cannot be reached: {cause_of(error)}") from None
        finally:
            _posting.reset(before)
        _finish(answer)
        _check(answer)

    return send


def _parsed(url: str, problem: str) -> urllib3.util.Url:
    with suppress(LocationValueError):
        if (address := urllib3.util.parse_url(url)).scheme in ("http", "https") and address.host:
            return address
    raise Problem(problem)


def _pools(url: str, **options: Any) -> urllib3.PoolManager:
    """requests only chooses the proxy. Sending with it would read .netrc and ignore the system's certificates."""
    if _LOOPBACK.fullmatch(urllib3.util.parse_url(url).host or "") or not (
        found := select_proxy(url, get_environ_proxies(url))
    ):
        return urllib3.PoolManager(**options)
    problem = "the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY cannot be used; write http://HOST:PORT"
    proxy = _parsed(found if "://" in found else f"http://{found}", problem)
    login = urllib3.make_headers(proxy_basic_auth=proxy.auth and unquote(proxy.auth))
    return urllib3.ProxyManager(proxy.url, proxy_headers=login, **options)


def _signer(secret: str) -> standardwebhooks.Webhook:
    """Decodes the secret strictly. The library would skip invalid characters, and so sign with the wrong key."""
    text = secret.removeprefix("whsec_")
    with suppress(ValueError):
        if key := b64decode(text + "=" * (-len(text) % 4), validate=True):
            return standardwebhooks.Webhook(key)
    raise Problem("the webhook's secret must be base64, with or without whsec_ in front")


def _finish(answer: Any) -> None:
    """Releases the connection. Only the status matters, so a short body is read just to allow reuse.

    After a failure the connection is closed, since a new one may reach another of the receiver's servers.
    """
    unread = answer.length_remaining if answer.status < 300 else None
    with suppress(HTTPError, OSError):
        if unread == 0:
            answer.drain_conn()
        elif unread and unread <= _MOST_READ and (socket := answer.connection.sock):
            socket.settimeout(_READ_SECONDS)
            answer.read1(_MOST_READ, decode_content=False)
    answer.close()
    answer.release_conn()


def _check(answer: urllib3.BaseHTTPResponse) -> None:
    text = f"the receiver answered {answer.status}"
    if 200 <= answer.status < 300:
        return
    if answer.status == 410:
        raise Gone(0, text)
    if 400 <= answer.status < 500 and answer.status not in _NOT_ABOUT_THE_MESSAGE:
        raise Declined(text)
    with suppress(InvalidHeader, ValueError, OverflowError):
        if seconds := urllib3.Retry().get_retry_after(answer):
            raise RetryAfter(seconds, f"{text}, and asked for a pause of {seconds:.0f} s")
    raise Outage(f"{text}, a redirect, which is never followed" if 300 <= answer.status < 400 else text)
