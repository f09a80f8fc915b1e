"""What docs/how-to/redis.md says: the table of the service's keys and channels, and how to set up a client."""

import re

from celery import Celery

from tests.site import ROOT

_CELLS = re.findall(r"^\| (`projections:.*?) \|", (ROOT / "docs/how-to/redis.md").read_text(), re.MULTILINE)
NAMES = re.findall(r"`(.*?)`", " ".join(_CELLS))


def documented(name):
    """In the table, a word in capitals stands for anything."""
    return any(re.fullmatch(re.sub("[A-Z]{2,}", ".+", re.escape(one)), name) for one in NAMES)


def client_as_documented(url):
    prefix = {"global_keyprefix": "projections:celery:"}
    app = Celery(broker=url, backend=url, set_as_current=False)
    app.conf.update(broker_transport_options=prefix, result_backend_transport_options=prefix)
    return app
