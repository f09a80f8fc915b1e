"""Middleware for authentication, limits on bodies, and security headers.

The API uses no cookies, because a browser would send them to every port of the host. The console stores the token in
its tab, and sends it like any other client.
"""

import re
from contextlib import closing, suppress
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from tasks.runtime.service import Service
from workers.http import tokens
from workers.http.responses import refusal
from workers.http.uploads import Body, Uploads

_MONITORING_PATHS = ("/health", "/metrics")
_POLICY = (
    "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "object-src 'none'"
)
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


def bearer_of(headers: Headers) -> bytes:
    scheme, _, token = headers.get("authorization", "").encode("latin-1").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


class Guard:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._settings, self._groups = (settings := service.settings), service.registry.groups
        self._on_loopback = is_loopback(settings.bind_host)
        self._uploads = Uploads(settings.timing)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and self._is_foreign(Headers(scope=scope)):
            return await WebSocketClose()(scope, receive, send)
        if scope["type"] != "http":  # The WebSocket route checks the token itself.
            return await self._app(scope, receive, send)

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
                body.close()  # A long-lived stream must not keep its upload reservation.
            await send(message)

        headers = Headers(scope=scope)
        refused = self._refused(scope, headers)
        with closing(Body(self._uploads, receive, headers, scope["path"])) as body:
            await (refusal(*refused) if refused else self._app)(scope, body.receive, send_guarded)

    def _refused(self, scope: Scope, headers: Headers) -> tuple[int, str] | None:
        """The status and cause of a refusal, or None. If the path needs a token, set `scope["access"]`."""
        path = scope["path"]
        is_foreign_probe = path.startswith(_MONITORING_PATHS) and self._is_rebound(headers)
        if path.startswith("/api") or is_foreign_probe or (path == "/openapi.json" and self._claims_access(headers)):
            try:
                scope["access"] = access = tokens.access_of(self._settings, bearer_of(headers), self._groups)
            except tokens.BadToken as bad:
                return 401, str(bad)
            if self._is_foreign(headers):
                return 403, "without API_TOKEN, only requests to localhost that come from no other site are answered"
            if is_foreign_probe and "operate" not in access.scopes:
                return 403, "this needs the scope operate, which the token lacks"
        return None

    def _claims_access(self, headers: Headers) -> bool:
        """Whether a request for the schema is checked like a request to `/api`, and gets the typed schema."""
        return bool(bearer_of(headers)) or not (tokens.are_required(self._settings) or self._is_foreign(headers))

    def _is_rebound(self, headers: Headers) -> bool:
        """Detect DNS rebinding: another site can point its name at 127.0.0.1, but Host then shows that name."""
        return self._on_loopback and not is_loopback(re.sub(r":[0-9]*\Z", "", headers.get("host", "localhost")))

    def _is_foreign(self, headers: Headers) -> bool:
        """Whether a server that needs no token was called from another site. Another port counts as another site."""
        if tokens.are_required(self._settings):
            return False
        own = f"http://{headers.get('host')}"
        origin, site = headers.get("origin", own), headers.get("sec-fetch-site", "none")
        is_listed = origin != "*" and origin in self._settings.cors_origins
        return self._is_rebound(headers) or not (is_listed or (origin == own and site in ("none", "same-origin")))
