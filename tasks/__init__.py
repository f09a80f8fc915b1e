"""What is done: the journal, lanes, refold, dead letters, side effects, and the thin Celery tasks."""
