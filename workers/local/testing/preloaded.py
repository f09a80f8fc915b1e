"""What the fork server imports once, so that each test's processes start in a moment, with no real sender."""

import gc
from pathlib import Path

from workers import bootstrap
from workers.celery import app
from workers.http.app import create_app
from workers.local.testing.receiver import Receiver

Receiver(Path.cwd()).replace_senders(bootstrap.service().registry)
create_app(bootstrap.service(), None)
app.loader.import_default_modules()
app.finalize()
gc.freeze()
