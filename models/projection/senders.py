"""The built-in senders, as values. `tasks.reactions` does the sending."""

from dataclasses import dataclass, field
from typing import Any

from models.errors import BadDeclaration


@dataclass(frozen=True)
class Setting:
    """Stands for an environment variable in a sender's option. The worker that sends reads the variable.

    Args:
        name: The variable's name.
    """

    name: str


class Sender:
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, str | Setting) and value) and name != "transport_options":
                raise BadDeclaration(f'{type(self).__name__}: {name} must be text, or a Setting("NAME")')


@dataclass(frozen=True)
class Webhook(Sender):
    """Posts a message's body as JSON, signed by the Standard Webhooks scheme.

    Args:
        url: The receiver's HTTP or HTTPS address. Redirects are not followed.
        secret: The signing key in base64, with or without `whsec_` in front. To rotate it, give several keys separated
            by spaces, and each one signs.
    """

    url: str | Setting = field(repr=False)
    secret: str | Setting = field(repr=False)


@dataclass(frozen=True)
class Topic(Sender):
    """Publishes a message's body as JSON to Pub/Sub.

    Args:
        name: The topic's name or its full path.
    """

    name: str | Setting


@dataclass(frozen=True)
class CeleryTask(Sender):
    """Sends a task to another Celery app, with the message's body as its keyword arguments.

    Args:
        name: The task's name.
        queue: The queue to send it to.
        broker: The URL of that app's broker. It is required.
        transport_options: That app's `broker_transport_options`. A value in it can be a `Setting`.
    """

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
