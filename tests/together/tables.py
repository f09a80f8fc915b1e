"""The model's tables, each a plain function of the events that count. A table maps a row's key to its columns."""

from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from hashlib import sha256
from itertools import count
from typing import NamedTuple
from zoneinfo import ZoneInfo

RECALLED, STUDIED, SCHEDULED = "ItemRecalled", "ItemStudied", "ReviewScheduled"
STARTED, COMPLETED, CREATED = "LearningSessionStarted", "LearningSessionCompleted", "VocabularyItemCreated"
ALARM = "AlarmSet"


def _of(events, *types):
    return [event for event in events if event["event_type"] in types]


def _time(event):
    return datetime.fromisoformat(event["occurred_at"])


def _local(event):
    return _time(event).astimezone(ZoneInfo(event.get("timezone", "UTC")))


def latest(events):
    return max(events, key=lambda one: (one.get("aggregate_version", 0), _time(one), one["event_id"]), default={})


def _total(events, name):
    return sum(event[name] for event in events)


def tally(events):
    points, last_at = _total(events, "recall_quality"), max(map(_time, events)).astimezone(UTC)
    return {
        "recalls": len(events),
        "points": points,
        "earned": Decimal(points) / 10,
        "owed": timedelta(hours=-7 * points),
        "grade": "passed" if any(one["recall_quality"] >= 3 for one in events) else "failed",
        "effort": {"fees": f"{len(events) / 4:.2f}", "last_at": last_at.isoformat().replace("+00:00", "Z")},
    }


def _in_time_order(events):
    return sorted(events, key=lambda one: (_time(one), one.get("aggregate_version", 0), one["event_id"]))


def trail(events):
    return {"event_ids": [event["event_id"] for event in _in_time_order(events)]}


def deck(events):
    cards = {}
    for event in _in_time_order(events):
        if event["event_type"] == COMPLETED:
            cards = {}
        elif event["event_type"] == STARTED:
            cards = {item: [*cards[item], f"one of {len(cards)}"] for item in sorted(cards)[:1]}
        elif event.get("recall_quality") == 2:
            cards.pop(event["item_id"], None)
        else:
            cards.setdefault(event["item_id"], []).append(event["event_id"])
    return {item: {"event_ids": event_ids} for item, event_ids in cards.items()}


def score(events):
    return {"points": _total(events, "recall_quality")}


def alarm(events):
    return {"hour": latest(events)["hour"]}


def item_progress(events):
    recalls, schedule = _of(events, RECALLED), latest(_of(events, SCHEDULED))
    return {
        "total_reviews": len(recalls),
        "successful_reviews": sum(one["recall_quality"] >= 3 for one in recalls),
        "last_reviewed": max(map(_time, recalls), default=None),
        "repetition_number": schedule.get("repetition_number", 0),
        "interval_days": schedule.get("interval_days", 0),
        "created_at": min(map(_time, events)),
        "updated_at": max(map(_time, events)),
    }


def calendar(events):
    return {"scheduled_for": datetime.fromisoformat(latest(events)["scheduled_for"])}


def session(events):
    completion = latest(_of(events, COMPLETED))
    return {
        "planned_items": latest(_of(events, STARTED)).get("planned_items"),
        "session_type": latest(_of(events, STARTED)).get("session_type"),
        "actual_items": len(_of(events, RECALLED)),
        "duration_minutes": completion["duration_seconds"] // 60 if completion else None,
        "status": "completed" if completion else "active",
    }


def day(events):
    recalls, completions = _of(events, RECALLED), _of(events, COMPLETED)
    qualities = Counter(one["recall_quality"] for one in recalls)
    return {f"recall_quality_{quality}": qualities[quality] for quality in range(6)} | {
        "hour_distribution": dict(Counter(str(_local(one).hour) for one in recalls)),
        "review_items": len(_of(events, STUDIED)),
        "study_sessions": len(completions),
        "total_study_time_minutes": _total(completions, "duration_seconds") // 60,
    }


def streak(events):
    days = {_local(event).date() for event in events}
    runs = {last: next(back for back in count() if last - timedelta(back) not in days) for last in days}
    return {"last_study_date": max(days), "longest_streak": max(runs.values()), "latest_streak": runs[max(days)]}


def item(events):
    return {"title": latest(events)["title"]}


class Table(NamedTuple):
    projector: str
    key: tuple
    types: tuple
    row: object

    def of(self, events):
        groups = defaultdict(list)
        for event in _of(events, *self.types):
            groups[tuple(_local(event).date() if name == "date" else event[name] for name in self.key)].append(event)
        return {key: self.row(own) for key, own in groups.items()}


class TableOfItems(Table):
    """`row` takes all of a user's events, and gives the row of each item."""

    def of(self, events):
        users = Table(self.projector, self.key[:1], self.types, self.row).of(events)
        return {(*user, item): row for user, rows in users.items() for item, row in rows.items()}


_USER, _ITEM = ("user_id",), ("user_id", "item_id")
TABLES = {
    "tallies": Table("tally", _ITEM, (RECALLED,), tally),
    "trails": Table("trail", _USER, (RECALLED,), trail),
    "cards": TableOfItems("deck", _ITEM, (RECALLED, STUDIED, STARTED, COMPLETED), deck),
    "scores": Table("score", _USER, (RECALLED,), score),
    "starts": Table("gate", _USER, (STARTED,), lambda events: {"started": len(events)}),
    "alarms": Table("alarm", _ITEM, (ALARM,), alarm),
    "item_progress_view": Table("progress", _ITEM, (RECALLED, STUDIED, SCHEDULED), item_progress),
    "review_calendar_view": Table("progress", _ITEM, (SCHEDULED,), calendar),
    "learning_session_view": Table("sessions", ("user_id", "session_id"), (STARTED, RECALLED, COMPLETED), session),
    "learning_stats_daily": Table("stats", ("user_id", "date"), (STUDIED, RECALLED, COMPLETED), day),
    "user_streak_view": Table("stats", _USER, (STUDIED, RECALLED, COMPLETED), streak),
    "item_mapping": Table("catalog", ("item_id",), (CREATED,), item),
}


def _group(value):
    is_long = isinstance(value, str) and len(value) > 2400
    return f"{value[:583]}...{sha256(value.encode()).hexdigest()}" if is_long else value


class Rollup(NamedTuple):
    source: str
    key: tuple
    sums: dict
    where: object = bool
    others: object = lambda _: {}  # A group's other columns, from its rows.

    def of(self, rows):
        groups, names = defaultdict(list), (TABLES | ROLLUPS | BUILT)[self.source].key
        for key, row in rows.items():
            if self.where(row := row | dict(zip(names, key, strict=True))):
                groups[tuple(_group(row[name]) for name in self.key)].append(row)
        return {
            key: {"learners": len(own)} | {name: _total(own, of) for name, of in self.sums.items()} | self.others(own)
            for key, own in groups.items()
        }


def _ranges(rows):
    return {
        "worth": Decimal(_total(rows, "points")) / 10,
        "fewest": min(row["recalls"] for row in rows),
        "first": min(row["user_id"] for row in rows),
        "best": max(row["points"] for row in rows),
    }


ROLLUPS = {
    "item_tallies": Rollup("tallies", ("item_id",), {"points": "points"}),
    "score_counts": Rollup("scores", ("points",), {}),
    "session_types": Rollup("learning_session_view", ("session_type",), {}, where=lambda row: row["session_type"]),
    "item_reviews": Rollup(
        "item_progress_view", ("item_id",), {"recalls": "total_reviews"}, where=lambda row: row["total_reviews"] > 0
    ),
    "item_ranges": Rollup("tallies", ("item_id",), {}, others=_ranges),
    "best_counts": Rollup(
        "item_ranges", ("best",), {}, others=lambda rows: {"cheapest": min(one["worth"] for one in rows)}
    ),
    "own_reviews": Rollup("item_progress_view", ("item_id", "user_id"), {"recalls": "total_reviews"}),
    "shared_reviews": Rollup("own_reviews", ("item_id",), {"recalls": "recalls"}),
}


class Derived(NamedTuple):
    """`of` takes the rows of all tables, by name."""

    key: tuple
    of: object


def labels(tables):
    titles = {item: row["title"] for (item,), row in tables["item_mapping"].items()}
    return {key: {"title": titles.get(key[1], ""), "recalls": row["recalls"]} for key, row in tables["tallies"].items()}


def medals(tables):
    return {(*key, number + 1): {} for key, row in tables["label_recalls"].items() for number in range(row["recalls"])}


def standings(tables):
    totals, own = tables["title_totals"], tables["title_recalls"]
    return {key: {"behind": totals[key[1:]]["recalls"] - row["recalls"]} for key, row in own.items()}


def crowds(tables):
    return {key: {"others": row["learners"] - 1} for key, row in tables["title_totals"].items() if row["learners"] > 1}


# Each comes after all that it is built on.
BUILT = {
    "labels": Derived(_ITEM, labels),
    "label_recalls": Rollup("labels", _ITEM, {"recalls": "recalls"}),
    "title_recalls": Rollup("labels", ("user_id", "title"), {"recalls": "recalls"}),
    "title_totals": Rollup("title_recalls", ("title",), {"recalls": "recalls"}),
    "medals": Derived((*_ITEM, "number"), medals),
    "standings": Derived(("user_id", "title"), standings),
    "crowds": Derived(("title",), crowds),
}
CHAIN = [name for name, table in BUILT.items() if isinstance(table, Derived)]
