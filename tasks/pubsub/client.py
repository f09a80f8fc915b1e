"""The connection to Pub/Sub: Google's clients, resource names, and the translation of its errors."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import grpc
from google.api_core import exceptions as api
from google.api_core.retry import Retry
from google.auth import exceptions as auth
from google.pubsub_v1 import PublisherClient, SubscriberClient
from google.pubsub_v1.services.publisher.transports import PublisherGrpcTransport
from google.pubsub_v1.services.subscriber.transports import SubscriberGrpcTransport

from tasks.db.errors import NotFound, Outage, Problem
from tasks.pubsub.settings import PubSubSettings
from tasks.runtime.timing import Timing

CALL_SECONDS = 30.0
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # A pull holds up to 10 MB; gRPC's default stops at 4.
    ("grpc.max_metadata_size", 4 * 1024 * 1024),
    ("grpc.keepalive_time_ms", 30_000),
    # By default the pause between reconnections grows to two minutes, which would outlast the outage.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_TRANSIENT = (
    api.ServiceUnavailable,
    api.DeadlineExceeded,
    api.InternalServerError,
    api.Unknown,
    api.ResourceExhausted,
    api.Aborted,
    api.Cancelled,
    api.RetryError,
)
# gRPC reports every failed refresh of credentials as UNAVAILABLE. These texts mean that Google refused the credentials.
_REFRESH_REFUSED = re.compile(
    r"(invalid_(grant|scope)|(invalid|unauthorized|deleted|disabled)_client|access_denied|admin_policy_enforced"
    r"|Reauthentication is needed|Unable to acquire impersonated credentials)[^'\"]*"
)
_FIX_CREDENTIALS = "replace the key in GOOGLE_APPLICATION_CREDENTIALS or log in again, and restart this process"

# This logger would print a traceback for each failed refresh, whose cause `explained` already reports.
logging.getLogger("grpc._plugin_wrapping").disabled = True


class Refused(Problem):
    """Pub/Sub finds the request itself invalid, so sending it again cannot help."""


class PubSub:
    """Both of Google's clients on one channel. Create it after any fork; it is safe to share between threads."""

    def __init__(self, settings: PubSubSettings) -> None:
        self.settings = settings
        self._channel = _open_channel(settings)
        self.publisher: Any = PublisherClient(transport=PublisherGrpcTransport(channel=self._channel))
        self.subscriber: Any = SubscriberClient(transport=SubscriberGrpcTransport(channel=self._channel))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    @property
    def timing(self) -> Timing:
        return self.settings.timing

    @property
    def topic(self) -> str:
        return self.path_of("topics", self.settings.pubsub_topic)

    @property
    def dead_letter_topic(self) -> str:
        return self.path_of("topics", self.settings.pubsub_dlq_topic)

    @property
    def named_subscriptions(self) -> list[str]:
        """The paths in PUBSUB_SUBSCRIPTION. A service that uses only push has none."""
        names = (name for name in self.settings.pubsub_subscription if name != "none")
        return list(dict.fromkeys(self.path_of("subscriptions", name) for name in names))

    @property
    def subscriptions(self) -> list[str]:
        """The same paths, for a command that needs at least one."""
        if not (paths := self.named_subscriptions):
            raise Problem("PUBSUB_SUBSCRIPTION names no subscription; set it to the subscriptions to use")
        return paths

    def path_of(self, kind: str, name: str) -> str:
        if name.startswith("projects/"):
            return name
        if self.settings.pubsub_project_id is None:
            raise Problem(f"PUBSUB_PROJECT_ID is not set; set it, or give {name} as projects/PROJECT/{kind}/{name}")
        return f"projects/{self.settings.pubsub_project_id}/{kind}/{name}"


def _open_channel(settings: PubSubSettings) -> Any:
    if emulator_host := settings.pubsub_emulator_host:
        return grpc.insecure_channel(emulator_host, options=[*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", 0)])
    try:
        return SubscriberGrpcTransport.create_channel(settings.pubsub_endpoint, options=_CHANNEL_OPTIONS)
    except auth.DefaultCredentialsError as error:
        raise Problem(
            "there are no usable Google credentials; set GOOGLE_APPLICATION_CREDENTIALS to a key file, "
            f"or PUBSUB_EMULATOR_HOST to an emulator ({error.args[0]})"
        ) from None


def retrying(timing: Timing, timeout: float = CALL_SECONDS) -> dict[str, Any]:
    """Call options that retry through a short outage. Google's defaults would retry for minutes."""
    return {"retry": Retry(_is_transient, initial=0.1, maximum=1, timeout=timing.pubsub_retry), "timeout": timeout}


def _is_transient(error: Exception) -> bool:
    return isinstance(error, _TRANSIENT) and not _credentials_refusal(error)


def _credentials_refusal(error: Exception) -> str | None:
    """Google's reason for refusing the credentials, if that is what the error means."""
    if isinstance(error, api.ServiceUnavailable) and (found := _REFRESH_REFUSED.search(error.message)):
        return found[0]
    return _message(error) if isinstance(error, api.Unauthorized) else None


@contextmanager
def explained(action: str, path: str, role: str) -> Iterator[None]:
    """Turn Google's errors into ones that say what could not be done to `path`, and what to do about it."""
    try:
        yield
    except api.GoogleAPIError as error:
        kind, cause = _diagnose(error, role)
        raise kind(f"cannot {action} {path}: {cause}") from None


def _diagnose(error: Exception, role: str) -> tuple[type[Problem], str]:
    message = _message(getattr(error, "cause", error))  # A RetryError wraps the last attempt's error.
    if refusal := _credentials_refusal(error):
        return Problem, f"Google does not accept the credentials ({refusal}); {_FIX_CREDENTIALS}"
    if isinstance(error, _TRANSIENT):
        return Outage, f"Pub/Sub is not available ({message})"
    if isinstance(error, api.NotFound):
        return NotFound, "it does not exist; check the name, or run `projections pubsub setup`"
    if isinstance(error, api.Forbidden):
        return Problem, f"permission denied; grant this account {role} on it ({message})"
    if isinstance(error, api.MethodNotImplemented):
        return Problem, "this server does not implement the call; Google's emulator lacks some features"
    return Refused if isinstance(error, api.InvalidArgument) else Problem, message


def _message(error: Exception) -> str:
    return str(getattr(error, "message", error)) or type(error).__name__
