"""Runs one step of a reload, `deploy [--try-folds]` or `refresh`, in a process that loads the user's code.

The stack replaces the service's processes between the two steps, if `deploy` has succeeded.
"""

import json
import logging
import sys
from pathlib import Path

from tasks.db.errors import Problem
from workers.bootstrap import connect
from workers.local.reload.deploying import deploy
from workers.local.reload.refreshing import refresh
from workers.local.reload.watching import SEARCH_PATH_FILE
from workers.logs import configure_logging
from workers.settings import load_settings

settings = load_settings(local_stack=False)
configure_logging(settings)
(log := logging.getLogger("workers.local.reload")).setLevel(logging.INFO)
try:
    if sys.argv[1] == "deploy":
        deploy(connect(settings), try_folds="--try-folds" in sys.argv)
    else:
        refresh(connect(settings))
except Problem as problem:
    log.error("%s", problem)
    sys.exit(1)
finally:
    Path(SEARCH_PATH_FILE).write_text(json.dumps(sys.path))
