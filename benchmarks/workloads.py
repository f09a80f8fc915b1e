"""Seeded events shaped like a flashcard app's: each review is a study, a recall and a schedule, within sessions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import count, cycle, islice
from pathlib import Path
from random import Random
from typing import Any
from uuid import UUID

import msgspec

Event = dict[str, Any]

_ZONES = (None, "Asia/Tokyo", "Europe/Berlin", "America/New_York")
_START = datetime(2010, 1, 1, 8, tzinfo=UTC)
_TITLED_ITEMS = 200


@dataclass(frozen=True)
class Workload:
    """Users take turns, one review each. A user has a deck of `items`; `novelty` is the share of new-item reviews."""

    name: str
    users: int
    items: int = 1200
    novelty: float = 0.1
    session: int = 40  # Reviews per session.

    def events(self) -> Iterator[Event]:
        chance = Random(self.name)
        for number in range(_TITLED_ITEMS):
            envelope = {"event_id": _uuid(chance), "occurred_at": _START, "item_id": f"itm_{number}"}
            yield {"event_type": "VocabularyItemCreated", **envelope, "title": f"word {number}", "tags": ["n5"]}
        for learner in cycle([self.reviews(f"{self.name}_{number}", chance) for number in range(self.users)]):
            yield from next(learner)

    def lines(self) -> Iterator[bytes]:
        return map(msgspec.json.encode, self.events())

    def reviews_only(self) -> Iterator[bytes]:
        return islice(self.lines(), _TITLED_ITEMS, None)

    def write(self, folder: Path, events: int) -> Path:
        path = folder / f"{self.name}-{events}.jsonl"
        return path if path.exists() else write_lines(path, islice(self.lines(), events))

    def reviews(self, user: str, chance: Random) -> Iterator[list[Event]]:
        zone, versions, now = chance.choice(_ZONES), list[int](), _START

        def event(event_type: str, **fields: Any) -> Event:
            envelope = {"event_type": event_type, "event_id": _uuid(chance), "occurred_at": now, "user_id": user}
            return envelope | fields | ({"timezone": zone} if zone else {})

        def of_item(event_type: str, item: int, **fields: Any) -> Event:
            versions[item] += 1
            ids = dict.fromkeys(("aggregate_id", "progress_id"), f"prg_{user}_{item}")
            return event(event_type, **ids, aggregate_version=versions[item], item_id=f"itm_{item}", **fields)

        for day in count():
            session, now = f"ses_{user}_{day}", now + timedelta(hours=chance.choice((20, 24, 24, 50)))
            for number in range(self.session):
                now += timedelta(milliseconds=chance.randrange(2000, 20_000))
                new = not versions or (len(versions) < self.items and chance.random() < self.novelty)
                versions += [0] * new
                item = len(versions) - 1 if new else chance.randrange(len(versions))
                days, quality = chance.choice((1, 6, 15, 38)), chance.choice((1, 3, 4, 4, 5))
                schedule = {"scheduled_for": now + timedelta(days), "interval_days": days, "easiness_factor": 2.36}
                recall = {"recall_quality": quality, "response_time_ms": chance.randrange(500, 9000)}
                review = [] if number else [event("LearningSessionStarted", session_id=session, planned_items=10)]
                review += (
                    of_item("ItemStudied", item, session_id=session, study_type="FirstTime" if new else "Review"),
                    of_item("ItemRecalled", item, session_id=session, **recall),
                    of_item("ReviewScheduled", item, **schedule, repetition_number=versions[item] // 3),
                )
                if number == self.session - 1:
                    review += [event("LearningSessionCompleted", session_id=session, duration_seconds=440)]
                yield review


def write_lines(path: Path, lines: Iterable[bytes]) -> Path:
    with path.open("wb") as file:
        file.writelines(line + b"\n" for line in lines)
    return path


def _uuid(chance: Random) -> str:
    return str(UUID(int=chance.getrandbits(128), version=4))


DEEP = Workload("deep", users=200)
WIDE = Workload("wide", users=10_000, novelty=0.5, session=10)
