"""Daily active learners, and how many of each cohort came back on day 1 and on day 7."""

import datetime as dt

from models import DailyStats, Rollup, Row, derived

active = Rollup("daily_active", DailyStats, by=["date"], count="learners")
cohorts = Rollup("learner_cohorts", DailyStats, by=["user_id"], count="days", minima={"cohort": "date"})


class CohortDay(Row):
    table = "cohort_days"
    user_id: str
    date: dt.date
    cohort: dt.date | None = None
    day: int = 0


@derived
def since_first_day(stats: DailyStats, learner: cohorts.Row) -> CohortDay | None:
    day = (stats.date - learner.cohort).days
    return CohortDay(stats.user_id, stats.date, learner.cohort, day) if day in (0, 1, 7) else None


RATES = "SELECT cohort, learners, day_1::float / learners AS day_1, day_7::float / learners AS day_7 FROM retention"
retention = Rollup(
    "retention",
    CohortDay,
    by=["cohort"],
    count="visits",
    sums={"learners": "day == 0", "day_1": "day == 1", "day_7": "day == 7"},
    views={"retention_rates": f"{RATES} WHERE learners > 0"},
)
