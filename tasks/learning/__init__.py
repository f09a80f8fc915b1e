"""Code specific to the learning app: queries about one learner, and the app's cache keys."""

MODULE = "models.learning"
CACHE_PREFIXES = "user_progress:", "due_items:"
