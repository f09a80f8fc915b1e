"""What is done: the journal, lanes, refold, dead letters, side effects, and the thin Celery tasks."""

from projections_cli import name_clash

if _clash := name_clash(["models"]):  # Applications import `tasks.bigquery` into their own process.
    raise ImportError(_clash)
