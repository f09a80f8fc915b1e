"""What runs: the Celery app, the bridge, the HTTP server, the CLI and the local stack."""

import atexit
import gc

from projections_cli import exit_on_name_clash

exit_on_name_clash()  # `celery -A workers` and `python -m workers` put the working directory first on the path.
gc.set_threshold(50_000, 20, 100)  # Imports and batches allocate many objects and hardly any cycles.
atexit.register(gc.freeze)  # Collecting garbage at exit would take a fifth of a short command's time.
