"""The built-in senders, as values. `tasks.reactions` does the sending."""

from dataclasses import dataclass, field

from models.errors import BadDeclaration


@dataclass(frozen=True)
class Setting:
    """An environment variable, which is read by the worker that sends."""

    name: str


class Sender:
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, str | Setting) and value) and not (name == "broker" and value is None):
                raise BadDeclaration(f'{type(self).__name__}: {name} must be text, or a Setting("NAME")')


@dataclass(frozen=True)
class Webhook(Sender):
    """Posts the body as JSON, signed by the Standard Webhooks scheme."""

    url: str | Setting = field(repr=False)
    secret: str | Setting = field(repr=False)


@dataclass(frozen=True)
class Topic(Sender):
    """Publishes the body as JSON to a Pub/Sub topic, given by its name or its full path."""

    name: str | Setting


@dataclass(frozen=True)
class CeleryTask(Sender):
    """Sends a task whose keyword arguments are the body. Without `broker` it goes to the service's own."""

    name: str
    queue: str | Setting = "celery"
    broker: str | Setting | None = field(default=None, repr=False)
