"""What the fork server imports once, so that each test's processes start in a moment."""

import gc
from importlib import import_module
from pathlib import Path

from workers import bootstrap
from workers.celery import app
from workers.http.app import create_app
from workers.local.testing.receiver import Receiver

# These would be imported as each process starts.
_LATER = """
    celery.bin.celery celery.apps.worker celery.apps.beat workers.fleet.beat workers.cli.serve
    workers.local.testing.processes
"""

Receiver(Path.cwd()).replace_senders(bootstrap.service().registry)
create_app(bootstrap.service(), None)
app.loader.import_default_modules()
app.finalize()
for name in _LATER.split():
    import_module(name)
gc.freeze()
