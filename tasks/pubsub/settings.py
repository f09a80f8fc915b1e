"""The PUBSUB_* settings."""

from pydantic import Field

from tasks.runtime.settings import Names, TimingSettings


class PubSubSettings(TimingSettings):
    pubsub_project_id: str | None = None
    pubsub_subscription: Names = ("progress-projection",)
    pubsub_topic: str = "progress-events"
    pubsub_dlq_topic: str = "progress-events-dlq"
    pubsub_max_messages: int = Field(1000, ge=1)
    pubsub_emulator_host: str | None = None
    pubsub_push_audience: str | None = None
    pubsub_push_service_account: Names = ()
    pubsub_push_certs_url: str = "https://www.googleapis.com/oauth2/v1/certs"

    @property
    def subscriptions(self) -> list[str]:
        """Their full paths. Empty if Pub/Sub is not configured."""
        project, names = self.pubsub_project_id, self.pubsub_subscription
        paths = [name if "/" in name else project and f"projects/{project}/subscriptions/{name}" for name in names]
        return list(dict.fromkeys(filter(None, paths)))

    @property
    def uses_pubsub(self) -> bool:
        return bool(self.pubsub_project_id or self.subscriptions)
