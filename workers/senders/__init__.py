"""The built-in senders of messages. Each loads its library when it is first used."""

from collections.abc import Callable
from typing import Any

import msgspec

from models.projection.reactions import Delivery, Notify
from models.projection.senders import CeleryTask, Webhook
from tasks.reactions.refusals import Declined
from workers.settings import Settings

_Send = Callable[[Delivery], None]


def sender(settings: Settings, notify: Notify, **fields: Any) -> _Send:
    if isinstance(notify.send, Webhook):
        from tasks.reactions import webhooks

        return webhooks.sender(notify, **fields)
    if isinstance(notify.send, CeleryTask):
        from workers.senders import celery_task

        return celery_task.sender(notify, **fields)
    return _to_topic(settings, notify, **fields)


def _to_topic(settings: Settings, notify: Notify, name: str) -> _Send:
    from tasks.pubsub import client, publishing

    pubsub = client.PubSub(settings)
    topic = pubsub.path_of("topics", name)

    def send(delivery: Delivery) -> None:
        attributes = {
            "message_id": delivery.id,
            "reaction": notify.name,
            "name": delivery.name,
            **delivery.trace_headers,
        }
        message = {
            "data": msgspec.json.encode(delivery.body),
            "attributes": attributes,
            "ordering_key": delivery.ordering_key,
        }
        try:
            publishing.send(pubsub, topic, [message], {"retry": None, "timeout": notify.time_limit})
        except client.Refused as refusal:
            raise Declined(str(refusal)) from None

    return send
