"""The Celery tasks, each a few lines around one plain function. The operators' tasks are a public interface."""
