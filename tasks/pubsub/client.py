"""The connection to Pub/Sub: Google's clients, resource names, and its errors put into words."""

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

from tasks.errors import NotFound, Outage, Problem
from tasks.settings import Settings

CALL_SECONDS = 30.0
RETRY_SECONDS = 10.0
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # A pull holds up to 10 MB; gRPC's default stops at 4.
    ("grpc.max_metadata_size", 4 * 1024 * 1024),
    ("grpc.keepalive_time_ms", 30_000),
    # By default the pause between reconnections grows to two minutes, which would outlast the outage.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),
]
_PASSING = (
    api.ServiceUnavailable,
    api.DeadlineExceeded,
    api.InternalServerError,
    api.Unknown,
    api.ResourceExhausted,
    api.Aborted,
    api.Cancelled,
    auth.TransportError,
)


class Refused(Problem):
    """Pub/Sub finds the request itself invalid, so sending it again cannot help."""


class PubSub:
    """Both of Google's clients on one channel. Make it after a fork; it is safe to share between threads."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._channel = _open_channel(settings.pubsub_emulator_host)
        self.publisher: Any = PublisherClient(transport=PublisherGrpcTransport(channel=self._channel))
        self.subscriber: Any = SubscriberClient(transport=SubscriberGrpcTransport(channel=self._channel))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    @property
    def topic(self) -> str:
        return self._path("topics", self.settings.pubsub_topic)

    @property
    def dead_letter_topic(self) -> str:
        return self._path("topics", self.settings.pubsub_dlq_topic)

    @property
    def subscriptions(self) -> list[str]:
        if not self.settings.pubsub_subscription:
            raise Problem("PUBSUB_SUBSCRIPTION names no subscription")
        return list(dict.fromkeys(self._path("subscriptions", name) for name in self.settings.pubsub_subscription))

    def _path(self, kind: str, name: str) -> str:
        if name.startswith("projects/"):
            return name
        if self.settings.pubsub_project_id is None:
            raise Problem(f"PUBSUB_PROJECT_ID is not set; set it, or give {name} as projects/PROJECT/{kind}/{name}")
        return f"projects/{self.settings.pubsub_project_id}/{kind}/{name}"


def _open_channel(emulator_host: str | None) -> Any:
    if emulator_host:
        return grpc.insecure_channel(emulator_host, options=[*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", 0)])
    try:
        return SubscriberGrpcTransport.create_channel("pubsub.googleapis.com:443", options=_CHANNEL_OPTIONS)
    except auth.DefaultCredentialsError as error:
        raise Problem(
            "there are no usable Google credentials; set GOOGLE_APPLICATION_CREDENTIALS to a key file, "
            f"or PUBSUB_EMULATOR_HOST to an emulator ({error.args[0]})"
        ) from None


def patiently(timeout: float = CALL_SECONDS) -> dict[str, Any]:
    """Options for a call that rides out a short outage. Google's defaults would hang on for minutes."""
    retry = Retry(lambda error: isinstance(error, _PASSING), initial=0.1, maximum=2, timeout=RETRY_SECONDS)
    return {"retry": retry, "timeout": timeout}


@contextmanager
def explained(action: str, path: str, role: str) -> Iterator[None]:
    """Turn Google's errors into ones that say what could not be done to `path`, and what to do about it."""
    failed = f"cannot {action} {path}"
    try:
        yield
    except api.NotFound:
        raise NotFound(f"{failed}: it does not exist; check the name, or run `projections pubsub setup`") from None
    except api.Forbidden as error:
        raise Problem(f"{failed}: permission denied; grant this account {role} on it ({_words(error)})") from None
    except (api.Unauthorized, auth.RefreshError) as error:
        raise Problem(f"{failed}: Google does not accept the credentials ({_words(error)})") from None
    except api.RetryError as error:
        raise Outage(f"{failed}: Pub/Sub is away ({_words(error.cause)})") from None
    except _PASSING as error:
        raise Outage(f"{failed}: Pub/Sub is away ({_words(error)})") from None
    except api.MethodNotImplemented:
        raise Problem(f"{failed}: this server cannot do that; Google's emulator lacks some features") from None
    except api.InvalidArgument as error:
        raise Refused(f"{failed}: {_words(error)}") from None
    except api.GoogleAPICallError as error:
        raise Problem(f"{failed}: {_words(error)}") from None


def _words(error: Exception) -> str:
    return str(getattr(error, "message", error)) or type(error).__name__
