"""Sending a message as a task of another Celery app. It shares nothing with our own broker's settings or pool."""

import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from celery import Celery
from kombu import Connection

from models.events.masking import MASK
from models.projection.reactions import Delivery, Notify
from tasks.broker import urls
from tasks.db.errors import Outage, Problem
from tasks.reactions.refusals import Declined
from tasks.reactions.senders import cause_of


def sender(
    notify: Notify, name: str, queue: str, broker: str, transport_options: dict[str, Any]
) -> Callable[[Delivery], None]:
    app, limit = Celery(set_as_current=False, fixups=[], changes={"task_publish_retry": False}), notify.time_limit
    urls = [broker] if broker.startswith("sentinel:") else broker.strip(";").split(";")
    pools = deque(_connection(url, transport_options, limit).Pool() for url in urls)

    def send(delivery: Delivery) -> None:
        if not isinstance(arguments := {} if delivery.body is None else delivery.body, dict):
            raise Declined("the body of a Celery task must be a dict of its keyword arguments")
        if b'"__type__":' in msgspec.json.encode(arguments):
            raise Declined("the body has a key __type__, which Celery would not read as text")
        options: dict[str, Any] = {"task_id": delivery.id, "headers": delivery.trace_headers, "ignore_result": True}
        if notify.source.personal:  # The app's workers log this, and its Flower shows it.
            options["kwargsrepr"] = repr(dict.fromkeys(arguments, MASK))
        with (pool := pools[0]).acquire() as connection:
            # Only the app knows its queue's arguments, so we do not declare the queue. AMQP confirms a message even if
            # the queue is missing, but returns it first if it is mandatory.
            if connection.transport.driver_type == "amqp":
                options |= {"declare": [], "mandatory": True, "confirm_timeout": limit}
            try:
                app.send_task(name, kwargs=arguments, queue=queue, connection=connection, **options)
            except Exception as error:
                connection.collect()
                pools.rotate(-1 if pool is pools[0] else 0)
                if "NO_ROUTE" in str(error):
                    raise Outage("the task's queue does not exist; start a worker of its app") from None
                raise Outage(f"the task's broker is not available: {cause_of(error)}") from None

    return send


def _connection(url: str, given: dict[str, Any], limit: float) -> Any:
    found = dict[str, Any]()
    if "master_name" in given:  # Celery's own form of a Sentinel URL.
        found["sentinel_kwargs"] = {"socket_timeout": limit}
    else:
        url, found = urls.for_celery(url, limit)
    timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout"), limit)
    options = timeouts | found | given | {"confirm_publish": True, "max_retries": 0}
    with suppress(ValueError, KeyError, TypeError):  # Their text may quote the URL's password.
        if "://" in url:
            connection: Any = Connection(url, connect_timeout=limit, transport_options=options)
            if connection.transport.driver_type == "amqp" and connection.ssl:
                of_url = connection.ssl if isinstance(connection.ssl, dict) else {}
                verified = {"cert_reqs": ssl.CERT_REQUIRED, "server_hostname": connection.hostname}
                connection.ssl = verified | {key.removeprefix("ssl_"): value for key, value in of_url.items()}
            return connection
    raise Problem("the task's broker cannot be read; write its URL, such as amqps://USER:PASSWORD@HOST/VHOST")
