"""Another team's Celery app, with Celery's defaults and queues of the same names as the service's."""

import os

from celery import Celery
from kombu import Queue
from redis import Redis

QUEUES = ("maintenance", "stats", "cache", "progress")


def connect(url):
    return Celery("theirs", broker=url, backend=url, set_as_current=False)


app = connect(os.environ.get("REDIS_URL"))
app.conf.update(task_queues=[Queue(name, routing_key=name) for name in QUEUES], task_default_queue="maintenance")
app.conf.update(task_acks_late=True, worker_send_task_events=True)


@app.task(name="theirs.long", shared=False)
def long():
    """Counts its starts, and runs until something is pushed to `finish`."""
    redis = Redis.from_url(os.environ["REDIS_URL"], socket_timeout=None)
    redis.incr("starts")
    return redis.blpop("finish")[1].decode()
