from contextlib import suppress

import pytest
from kombu import Connection, Queue
from kombu.common import ignore_errors

from workers.stack.servers import Redis
from workers.transport import Transport


def test_a_channel_that_held_a_task_when_redis_died_raises_only_connection_errors(tmp_path):
    redis, held = Redis(tmp_path), []
    redis.start()
    try:
        connection = Connection(redis.url, transport=Transport, transport_options={"max_retries": 0})
        connection.Producer(connection.default_channel).publish("task", routing_key="q", declare=[Queue("q")])
        connection.Consumer([Queue("q")], connection.default_channel, on_message=held.append).consume()
        connection.Consumer([Queue("control")], connection.channel(), on_message=held.append).consume()
        connection.drain_events(timeout=30)
        with suppress(TimeoutError):
            connection.drain_events(timeout=0.01)
    finally:
        redis.kill()

    connection.collect()  # These two are what Celery's consumer does before it reconnects.
    ignore_errors(connection, connection.close)
    with pytest.raises(connection.connection_errors):
        held[0].ack()
