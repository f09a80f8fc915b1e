"""Pub/Sub push: checking the OIDC token that Google signs, and opening the request's body."""

import re
from contextlib import suppress
from datetime import datetime
from math import inf
from threading import Lock
from time import monotonic

import msgspec
import requests
from google.auth import exceptions, jwt

from models.errors import Invalid
from models.events.message import Message
from models.events.times import instant_in
from tasks.db.errors import Outage, Problem
from tasks.pubsub.settings import PubSubSettings

_ISSUERS = ("accounts.google.com", "https://accounts.google.com")
_PUBLISH_TIME = "x-goog-pubsub-publish-time"
# The headers that HTTP and proxies add, and those that may hold a credential.
_NO_ATTRIBUTE = re.compile(
    r"host|from|via|te|expect|forwarded|connection|keep-alive|upgrade|user-agent|content-length|transfer-encoding"
    r"|accept(-.*)?|(x|cf|cdn|proxy)-.*|(?!ce-).*(authorization|cookie|token|secret|password|jwt|api.?key).*"
)
_FRESH_SECONDS = 3600
_FETCH_SECONDS = 5
_CLOCK_SKEW_SECONDS = 60


class Unauthenticated(Problem):
    """The token is missing, has expired, or was not signed by Google."""


class WrongCaller(Problem):
    """Google signed the token, but for another audience or account."""


class PushTokens:
    def __init__(self, settings: PubSubSettings) -> None:
        self._settings = settings
        self._certificates: dict[str, str] = {}
        self._fetched_at = self._tried_at = -inf
        self._failure: str | None = None
        self._lock = Lock()

    def check(self, token: str) -> None:
        try:
            certificate = self._certificate(str(jwt.decode_header(token).get("kid")))
            claims = jwt.decode(token, certificate, clock_skew_in_seconds=_CLOCK_SKEW_SECONDS)
        except (exceptions.GoogleAuthError, ValueError, TypeError, RecursionError):  # Their texts can quote the token.
            raise Unauthenticated("the token is malformed, has expired, or is not signed by Google") from None
        if claims.get("iss") not in _ISSUERS:
            raise Unauthenticated("the token was not issued by Google")
        if claims.get("aud") != self._settings.pubsub_push_audience:
            raise WrongCaller("the token's audience is not PUBSUB_PUSH_AUDIENCE")
        if (
            claims.get("email") not in self._settings.pubsub_push_service_account
            or claims.get("email_verified") is not True
        ):
            raise WrongCaller("the token's account is not PUBSUB_PUSH_SERVICE_ACCOUNT")

    def _certificate(self, key_id: str) -> str:
        """Google rotates its keys, so an unknown key id causes a fetch. If that fails, cached keys stay in use."""
        with self._lock:
            outdated = key_id not in self._certificates or monotonic() - self._fetched_at > _FRESH_SECONDS
            if outdated and monotonic() - self._tried_at > self._settings.timing.push_keys_retry:
                self._fetch()
            if key_id not in self._certificates and self._failure:
                raise Outage(f"Google's signing keys cannot be fetched from PUBSUB_PUSH_CERTS_URL: {self._failure}")
            if key_id not in self._certificates:
                raise Unauthenticated("the token is not signed with one of Google's keys")
            return self._certificates[key_id]

    def _fetch(self) -> None:
        try:
            response = requests.get(self._settings.pubsub_push_certs_url, timeout=_FETCH_SECONDS)
            response.raise_for_status()
            self._certificates = msgspec.json.decode(response.content, type=dict[str, str])
        except (requests.RequestException, msgspec.DecodeError) as error:
            self._failure = type(error).__name__
        else:
            self._fetched_at, self._failure = monotonic(), None
        self._tried_at = monotonic()


class _Pushed(msgspec.Struct, rename="camel"):
    data: bytes = b""
    attributes: dict[str, str] | None = None
    publish_time: str | None = None


class _Wrapped(msgspec.Struct):
    """A push body. Decoding skips unknown fields, so a large unwrapped body costs no extra memory."""

    message: _Pushed
    subscription: str


def message_of(body: bytes, headers: dict[str, str]) -> Message:
    """Under payload unwrapping the body is the message itself, and its attributes and metadata come as headers."""
    if _PUBLISH_TIME not in headers:
        with suppress(ValueError, RecursionError):
            pushed = msgspec.json.decode(body, type=_Wrapped).message
            return Message(pushed.data, pushed.attributes or None, _published_at(pushed.publish_time))
    attributes = {name: _as_utf8(value) for name, value in headers.items() if not _NO_ATTRIBUTE.fullmatch(name)}
    return Message(body, attributes or None, _published_at(headers.get(_PUBLISH_TIME)))


def _published_at(sent: str | None) -> datetime | None:
    with suppress(Invalid):
        return instant_in(sent)
    return None


def _as_utf8(header: str) -> str:
    """The server reads a header's bytes as Latin-1."""
    with suppress(UnicodeError):
        return header.encode("latin-1").decode()
    return header
