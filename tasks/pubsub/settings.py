"""The PUBSUB_* settings."""

import re

from pydantic import Field, field_validator

from tasks.runtime.settings import Names, TimingSettings


class PubSubSettings(TimingSettings):
    # Pub/Sub
    pubsub_project_id: str | None = None
    """The Google Cloud project of every topic and subscription that is given by a short name."""
    pubsub_subscription: Names = ("progress-projection",)
    """A comma-separated list of the subscriptions that the bridge pulls from, as short names or as
    `projects/P/subscriptions/S`. Set it to `none` if you use only push, so that health expects no bridge."""
    pubsub_topic: str = "progress-events"
    """The topic of the events, as a short name or as `projects/P/topics/T`."""
    pubsub_dlq_topic: str = "progress-events-dlq"
    """The topic to which dead letters are published, in the same form."""
    pubsub_max_messages: int = Field(1000, ge=1)
    """The most messages that one pull asks for. Pub/Sub may give far fewer, and never gives more than 1,000."""
    pubsub_endpoint: str = "pubsub.googleapis.com:443"
    """The host and port for every call to Pub/Sub, always with TLS and credentials. Pub/Sub keeps a key's order only
    within one region, so name a regional endpoint, such as `us-east1-pubsub.googleapis.com`, if you publish from
    several."""
    pubsub_emulator_host: str | None = None
    """The host and port of an emulator. It overrides `PUBSUB_ENDPOINT`, and no credentials are used."""
    pubsub_push_audience: str | None = None
    """The audience in a push subscription's tokens, which by default is the URL that it pushes to. `/pubsub/push`
    answers 404 until this and `PUBSUB_PUSH_SERVICE_ACCOUNT` are set."""
    pubsub_push_service_account: Names = ()
    """A comma-separated list of the email addresses of the service accounts that may push."""
    pubsub_push_certs_url: str = "https://www.googleapis.com/oauth2/v1/certs"
    """The URL from which Google's signing certificates are fetched. Only tests need to change it."""

    @field_validator("pubsub_endpoint")
    @classmethod
    def _with_port(cls, endpoint: str) -> str:
        if not (found := re.fullmatch(r"(?:https://)?([\w.-]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?/?", endpoint)):
            raise ValueError("give a host that serves TLS, and any port, such as us-east1-pubsub.googleapis.com:443")
        return found[1] + (found[2] or ":443")

    @property
    def subscriptions(self) -> list[str]:
        """Their full paths. Empty if Pub/Sub is not configured, or only pushes."""
        project, names = self.pubsub_project_id, [name for name in self.pubsub_subscription if name != "none"]
        paths = [name if "/" in name else project and f"projects/{project}/subscriptions/{name}" for name in names]
        return list(dict.fromkeys(filter(None, paths)))

    @property
    def uses_pubsub(self) -> bool:
        return bool(self.pubsub_project_id or self.subscriptions)
