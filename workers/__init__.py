"""What runs: the Celery app, the bridge, the HTTP server, the CLI and the local stack."""

from projections_cli import exit_on_name_clash

exit_on_name_clash()  # `celery -A workers` and `python -m workers` put the working directory first on the path.
