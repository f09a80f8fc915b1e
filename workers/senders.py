"""The built-in senders of messages. Each loads its library when it is first used."""

from collections.abc import Callable
from functools import partial

import msgspec

from models.projection.projector import Refused
from models.projection.reactions import Delivery, Notify
from models.projection.senders import CeleryTask, Sender, Topic, Webhook
from tasks.db.errors import Outage
from tasks.reactions.senders import Factory
from workers.broker import connection_config
from workers.settings import Settings

_Send = Callable[[Delivery], None]


def factories(settings: Settings) -> dict[type[Sender], Factory]:
    return {Webhook: _to_webhook, Topic: partial(_to_topic, settings), CeleryTask: partial(_to_celery, settings)}


def _to_webhook(notify: Notify, url: str, secret: str) -> _Send:
    from tasks.reactions import webhooks

    return webhooks.sender(notify, url, secret)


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
            raise Refused(str(refusal)) from None

    return send


def _to_celery(settings: Settings, notify: Notify, name: str, queue: str, broker: str | None) -> _Send:
    from celery import Celery

    own = connection_config(settings)
    config = own | dict.fromkeys(("broker_url", "broker_read_url", "broker_write_url"), broker or own["broker_url"])
    app = Celery(set_as_current=False, changes=config | {"result_backend": None})

    def send(delivery: Delivery) -> None:
        if not isinstance(arguments := {} if delivery.body is None else delivery.body, dict):
            raise Refused("the body of a Celery task must be a dict of its keyword arguments")
        if b'"__type__":' in msgspec.json.encode(arguments):
            raise Refused("the body has a key __type__, which Celery would not read as text")
        try:
            app.send_task(
                name,
                kwargs=arguments,
                queue=queue,
                task_id=delivery.id,
                headers=delivery.trace_headers,
                ignore_result=True,
            )
        except Exception as error:  # Its text may quote the broker's address.
            raise Outage(f"the task's broker is not available: {type(error).__name__}") from None

    return send
