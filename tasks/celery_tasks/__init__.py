"""The Celery tasks: each a few lines around one plain function. Their names and arguments are public."""
