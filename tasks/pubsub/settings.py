"""The PUBSUB_* settings."""

import re

from pydantic import Field, field_validator

from tasks.runtime.settings import Names, TimingSettings


class PubSubSettings(TimingSettings):
    pubsub_project_id: str | None = None
    pubsub_subscription: Names = ("progress-projection",)
    pubsub_topic: str = "progress-events"
    pubsub_dlq_topic: str = "progress-events-dlq"
    pubsub_max_messages: int = Field(1000, ge=1)
    pubsub_endpoint: str = "pubsub.googleapis.com:443"
    pubsub_emulator_host: str | None = None
    pubsub_push_audience: str | None = None
    pubsub_push_service_account: Names = ()
    pubsub_push_certs_url: str = "https://www.googleapis.com/oauth2/v1/certs"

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
