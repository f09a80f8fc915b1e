"""Pub/Sub push: checking the OIDC token that Google signs, and opening the request's body."""

from contextlib import suppress
from datetime import datetime
from math import inf
from threading import Lock
from time import monotonic

import msgspec
import requests
from google.auth import exceptions, jwt

from models.errors import Invalid
from models.events.documents import exact_value_of
from models.events.envelope import Event
from models.events.message import Message
from models.events.names import folded
from models.events.readers import pubsub_message
from models.events.times import instant_in
from tasks.db.errors import Outage, Problem
from tasks.pubsub.settings import PubSubSettings

_ISSUERS = ("accounts.google.com", "https://accounts.google.com")
_ENVELOPE = {folded(name) for name in ("event_type", "content-type", *Event.__struct_fields__)}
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
        """Google rotates its keys, so an unknown one causes a fetch. Known ones serve while fetching fails."""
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


def message_of(body: bytes, headers: dict[str, str]) -> Message:
    """Under payload unwrapping the body is the message itself, and the attributes come as headers."""
    with suppress(ValueError, RecursionError):
        match exact_value_of(body.decode()):
            case {"message": dict(message), "subscription": _}:
                return Message(*pubsub_message(message), _published_at(message.get("publishTime")))
    return Message(body, {name: value for name, value in headers.items() if _is_attribute(name)} or None)


def _published_at(sent: object) -> datetime | None:
    with suppress(Invalid):
        return instant_in(sent)
    return None


def _is_attribute(header: str) -> bool:
    """Only those that can hold the envelope or the format, since the others include the token."""
    return header.startswith("ce-") or folded(header) in _ENVELOPE
