"""What the fork server imports once, so that each test's processes start in a moment, with no real sender."""

import gc
import warnings
from functools import cache
from pathlib import Path

from celery.exceptions import SecurityWarning
from celery.utils.imports import load_extension_class_names

from workers import bootstrap
from workers.celery import app
from workers.http.app import create_app
from workers.local.testing.receiver import Receiver
from workers.settings import load_settings

warnings.simplefilter("ignore", SecurityWarning)  # As root, it would head the log of every failed test.
vars(bootstrap)["load_settings"] = cache(load_settings)  # Every fork has the same environment.
for namespace in ("celery.result_backends", "celery.beat_schedulers"):
    load_extension_class_names(namespace)
Receiver(Path.cwd()).replace_senders(bootstrap.service().registry)
create_app(bootstrap.service(), None)
app.loader.import_default_modules()
app.finalize()
gc.freeze()
