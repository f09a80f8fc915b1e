"""What runs: the Celery app, the bridge, the HTTP server, the CLI and the local stack."""
