"""The built-in senders, as values. `tasks.reactions` does the sending."""

from dataclasses import dataclass, field
from typing import Any

from models.errors import BadDeclaration


@dataclass(frozen=True)
class Setting:
    """An environment variable, which is read by the worker that sends."""

    name: str


class Sender:
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, str | Setting) and value) and name != "transport_options":
                raise BadDeclaration(f'{type(self).__name__}: {name} must be text, or a Setting("NAME")')


@dataclass(frozen=True)
class Webhook(Sender):
    """Posts the body as JSON, signed by the Standard Webhooks scheme with each of the space-separated secrets."""

    url: str | Setting = field(repr=False)
    secret: str | Setting = field(repr=False)


@dataclass(frozen=True)
class Topic(Sender):
    """Publishes the body as JSON to a Pub/Sub topic, given by its name or its full path."""

    name: str | Setting


@dataclass(frozen=True)
class CeleryTask(Sender):
    """Sends a task whose keyword arguments are the body. `broker` and `transport_options` are those of its app."""

    name: str
    queue: str | Setting = "celery"
    broker: str | Setting = field(default="", repr=False)
    transport_options: dict[str, Any] = field(default_factory=dict, repr=False, hash=False)

    def __post_init__(self) -> None:
        if not self.broker:
            advice = 'name the broker of the app that runs the task, as in broker=Setting("APP_BROKER_URL")'
            raise BadDeclaration(f"CeleryTask {self.name}: {advice}")
        if not isinstance(self.transport_options, dict):
            raise BadDeclaration(f"CeleryTask {self.name}: transport_options must be a dict")
        super().__post_init__()
