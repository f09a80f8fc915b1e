"""The documented keys and channels of the service, and a client that is set up as docs/how-to/redis.md says."""

import re

from celery import Celery

from tasks.broker import names

NAMES = [f"projections:{name}" for name in re.findall(r"^    (\S+)", names.__doc__, re.MULTILINE)]


def documented(name):
    """In the list, a word in capitals stands for anything."""
    return any(re.fullmatch(re.sub("[A-Z]{2,}", ".+", re.escape(one)), name) for one in NAMES)


def client_as_documented(url):
    prefix = {"global_keyprefix": "projections:celery:"}
    app = Celery(broker=url, backend=url, set_as_current=False)
    app.conf.update(broker_transport_options=prefix, result_backend_transport_options=prefix)
    return app
