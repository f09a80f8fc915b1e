"""What is particular to the learning app: queries that show a learner, and the app's cache keys."""

MODULE = "models.learning"
CACHE_PREFIXES = "user_progress:", "due_items:"
