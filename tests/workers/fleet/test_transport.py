from contextlib import suppress

import pytest
from kombu import Connection, Message, Queue
from kombu.common import ignore_errors
from kombu.exceptions import ChannelError
from redis import RedisError

from tasks.broker.names import CELERY_PREFIX
from tests import redis_faults
from tests.site import PATIENCE_SECONDS
from workers.fleet.transport import Transport
from workers.local.stack.servers import Redis


def test_a_channel_that_held_a_task_when_redis_died_raises_only_connection_errors(tmp_path):
    redis, held = Redis(tmp_path), []
    redis.start()
    try:
        connection = Connection(redis.url, transport=Transport, transport_options={"max_retries": 0})
        connection.Producer(connection.default_channel).publish("task", routing_key="q", declare=[Queue("q")])
        connection.Consumer([Queue("q")], connection.default_channel, on_message=held.append).consume()
        connection.Consumer([Queue("control")], connection.channel(), on_message=held.append).consume()
        connection.drain_events(timeout=PATIENCE_SECONDS)
        with suppress(TimeoutError):
            connection.drain_events(timeout=0.01)
    finally:
        redis.kill()

    connection.collect()  # These two are what Celery's consumer does before it reconnects.
    ignore_errors(connection, connection.close)
    with pytest.raises(connection.connection_errors):
        held[0].ack()


def test_another_app_s_key_is_not_taken_for_a_queue(site):
    site.service.cache.set("sessions", "the app's own")
    options = {"global_keyprefix": CELERY_PREFIX}
    with Connection(site.variables["REDIS_URL"], transport=Transport, transport_options=options) as connection:
        with pytest.raises(ChannelError, match="NOT_FOUND"):
            connection.default_channel.queue_declare("sessions", passive=True)
        connection.Producer().publish("task", routing_key="stats")
        assert connection.default_channel.queue_declare("stats", passive=True).message_count == 1


def test_entries_of_a_queue_that_are_no_tasks_are_discarded_without_being_quoted(site, caplog):
    held, strays = [], ("ann", b"\xff", '"ann"', "{}", '{"properties": {"delivery_tag": "ann"}}')
    site.service.cache.lpush("strays", *strays)
    with Connection(site.variables["REDIS_URL"], transport=Transport) as connection:
        connection.Producer().publish("task", routing_key="strays")
        connection.Consumer([Queue("strays")], on_message=held.append, prefetch_count=1).consume()
        while not held:
            connection.drain_events(timeout=PATIENCE_SECONDS)
    assert [message.body for message in held] == [b"task"]
    assert caplog.text.count("not a Celery task") == len(strays) and "ann" not in caplog.text


def test_a_task_that_is_taken_or_ended_while_redis_is_full_runs_and_frees_its_place(redis_server):
    held = []
    with Connection(redis_server.url, transport=Transport) as connection:
        for body in ("first", "second", "third"):
            connection.Producer().publish(body, routing_key="full", declare=[Queue("full")])
        connection.Consumer([Queue("full")], on_message=held.append, prefetch_count=1).consume()
        with redis_faults.full(redis_server):
            for end in (Message.ack, Message.requeue):
                connection.drain_events(timeout=PATIENCE_SECONDS)
                with suppress(RedisError):
                    end(held[-1])
        connection.drain_events(timeout=PATIENCE_SECONDS)
    assert [message.body for message in held] == [b"first", b"second", b"third"]
