"""Who may ask what, how much they may send, and what a browser may do with the answer.

There are no cookies: a browser sends those to every port of a host. The dashboard keeps the token for its own origin
and tab, and sends it like any other client.
"""

import re
from contextlib import suppress
from hmac import compare_digest
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tasks.settings import Settings
from workers.http.answers import refusal

MAX_BODY_BYTES = 10 * 2**20
_TOO_LARGE = "the body is too large; the limit is 10 MB, so send it in parts"
_TELLING = ("/health", "/metrics")
_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; object-src 'none'"
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"


def token_of(settings: Settings) -> bytes:
    """Empty if none is set. A secret that was read from a file often ends in a line break."""
    return settings.api_token.get_secret_value().strip().encode(errors="surrogateescape") if settings.api_token else b""


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._token = token_of(settings)
        self._on_loopback = is_loopback(settings.bind_host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        refused = self._refused(scope["path"], Headers(scope=scope))
        await (refusal(*refused) if refused else self._app)(scope, _limited(receive), send_guarded)

    def _refused(self, path: str, headers: Headers) -> tuple[int, str] | None:
        # Another site can point a name of its own at 127.0.0.1, but the request then carries that name.
        renamed = self._on_loopback and not is_loopback(re.sub(r":[0-9]*\Z", "", headers.get("host", "localhost")))
        private = path.startswith("/api") or (renamed and path.startswith(_TELLING))
        if private and self._token and not self._has_token(headers):
            return 401, "send `Authorization: Bearer` with the server's API_TOKEN"
        if private and not self._token and (renamed or _from_another_site(headers)):
            return 403, "without API_TOKEN, only requests to localhost that come from no other site are answered"
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return 413, _TOO_LARGE
        return None

    def _has_token(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").encode("latin-1").partition(b" ")
        return scheme.lower() == b"bearer" and compare_digest(token.strip(), self._token)


def _from_another_site(headers: Headers) -> bool:
    """Another port of this host is another site too."""
    own = f"http://{headers.get('host')}"
    return headers.get("origin", own) != own or headers.get("sec-fetch-site", "none") not in ("none", "same-origin")


def _limited(receive: Receive) -> Receive:
    """For a chunked body, whose length nobody states."""
    received = 0

    async def receive_limited() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)
        return message

    return receive_limited
