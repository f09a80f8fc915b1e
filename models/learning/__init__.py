"""The learning models: an ordinary projector module, loaded unless LEARNING_MODELS is false.

Their folds work in any order, since they keep only sums, minima, maxima, sets, and the latest value with its stamp.
"""

from models import Export
from models.learning import activity, catalog, progress, sessions, stats

ACTIVITY, CATALOG, PROGRESS = activity.activity, catalog.catalog, progress.progress
SESSIONS, STATS = sessions.sessions, stats.stats

ITEMS = Export.of(
    progress.ItemProgress, "item_progress", omit=["timed_reviews", "total_response_time_ms", "schedule_stamp"]
)
DAYS = Export.of(stats.DailyStats, "daily_stats")
SESSION_ROWS = Export.of(sessions.LearningSession, "learning_sessions", omit=["start_stamp", "completion_stamp"])
ITEM_TITLES = Export.of(catalog.ItemMapping, "item_mapping", omit=["stamp"])
