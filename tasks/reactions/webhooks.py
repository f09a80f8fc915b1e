"""Posting a message as a webhook, signed by the Standard Webhooks scheme. Errors never quote the address or secret."""

from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import unquote

import msgspec
import standardwebhooks
import urllib3
from urllib3.exceptions import HTTPError, InvalidHeader, LocationValueError

from models.projection.projector import Refused
from models.projection.reactions import Delivery, Notify, RetryAfter
from tasks.db.errors import Outage, Problem

# These speak of the receiver or of our set-up, and not of the message, so it is tried again.
_NOT_ABOUT_THE_MESSAGE = {401, 403, 404, 405, 407, 408, 425, 429}
_MOST_READ = 65_536


def sender(notify: Notify, url: str, secret: str) -> Callable[[Delivery], None]:
    address, signer = _parsed(url), _signer(secret)
    pool = urllib3.connection_from_url(url, maxsize=notify.concurrency, retries=False, timeout=notify.time_limit)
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
            "webhook-signature": signer.sign(delivery.id, now, body.decode()),
        }
        try:
            answer = pool.urlopen(
                "POST", address.request_uri, body, headers, redirect=False, preload_content=False, decode_content=False
            )
        except HTTPError as error:
            cause = getattr(error.__context__, "strerror", None) or type(error).__name__
            raise Outage(f"the receiver cannot be reached: {cause}") from None
        _finish(answer)
        _check(answer)

    return send


def _parsed(url: str) -> urllib3.util.Url:
    with suppress(LocationValueError):
        if (address := urllib3.util.parse_url(url)).scheme in ("http", "https") and address.host:
            return address
    raise Problem("the webhook's address cannot be read; write https://HOST/PATH")


def _signer(secret: str) -> standardwebhooks.Webhook:
    """The library would skip what is not base64, and so sign with another key than the receiver's."""
    text = secret.removeprefix("whsec_")
    with suppress(ValueError):
        if key := b64decode(text + "=" * (-len(text) % 4), validate=True):
            return standardwebhooks.Webhook(key)
    raise Problem("the webhook's secret must be base64, with or without whsec_ in front")


def _finish(answer: urllib3.BaseHTTPResponse) -> None:
    """The status is the answer. The body is read only so that the connection can be used again."""
    with suppress(HTTPError):
        answer.read(_MOST_READ)
    answer.close()
    answer.release_conn()


def _check(answer: urllib3.BaseHTTPResponse) -> None:
    text = f"the receiver answered {answer.status}"
    if 200 <= answer.status < 300:
        return
    if 400 <= answer.status < 500 and answer.status not in _NOT_ABOUT_THE_MESSAGE:
        raise Refused(text)
    with suppress(InvalidHeader, ValueError, OverflowError):
        if seconds := urllib3.Retry().get_retry_after(answer):
            raise RetryAfter(seconds, f"{text}, and asked for a pause of {seconds:.0f} s")
    raise Outage(f"{text}, a redirect, which is never followed" if 300 <= answer.status < 400 else text)
