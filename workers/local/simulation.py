"""Simulated learners who study by SM-2 in several time zones, and a network that delays and repeats their events."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from itertools import count, islice
from random import Random
from typing import Any

from models.events.calendar import zone_named

Event = dict[str, Any]

ZONES = (
    "Asia/Tokyo",
    "Europe/Berlin",
    "America/New_York",
    "Asia/Kolkata",
    "America/Sao_Paulo",
    "Australia/Sydney",
    "America/Los_Angeles",
    "Africa/Nairobi",
)
WORDS = {
    "nature": "山 川 海 空 雨 雪 花 森 星 月 風 島",
    "food": "ご飯 水 お茶 魚 肉 卵 野菜 果物 塩 砂糖 豆腐 味噌",
    "people": "友達 家族 先生 学生 母 父 子供 医者",
    "places": "駅 学校 病院 図書館 公園 銀行 空港 店",
    "verbs": "食べる 飲む 見る 聞く 読む 書く 話す 歩く 走る 買う 待つ 覚える",
    "adjectives": "大きい 小さい 新しい 古い 高い 安い 暑い 寒い",
}
DECK = [(category, word) for category, words in WORDS.items() for word in words.split()]
DECK += [("prices", f"{yen}円") for yen in range(10, 5000, 10)]

COHORT = 1000  # How many learners are simulated at once. This bounds the memory, whatever their total.
LIVE_EVENTS_A_DAY = 10  # In a live simulation, a delay of one "day" lasts this many events.
LATE_SHARE = 0.03
REPEATED_SHARE = 0.02
MOST_NEW_ITEMS_A_DAY = 6
MOST_REVIEWS_A_DAY = 40
LONGEST_INTERVAL_DAYS = 3650


@dataclass(slots=True)
class Card:
    number: int
    due: date
    repetitions: int = 0
    easiness: float = 2.5
    interval_days: int = 0

    def review(self, quality: int, day: date) -> None:
        """Schedule the next review by the SM-2 algorithm."""
        self.repetitions = self.repetitions + 1 if quality >= 3 else 0
        grown = min(round(self.interval_days * self.easiness), LONGEST_INTERVAL_DAYS)
        self.interval_days = {0: 1, 1: 1, 2: 6}.get(self.repetitions, grown)
        self.easiness = max(1.3, round(self.easiness + 0.1 - (5 - quality) * (0.08 + (5 - quality) * 0.02), 2))
        self.due = day + timedelta(days=self.interval_days)


class Learner:
    def __init__(self, run: str, number: int) -> None:
        self.user_id = f"usr_{number}"
        self.stream = f"{run}-{number}"
        self.zone = ZONES[(number - 1) % len(ZONES)]
        self.random = Random(self.stream)
        self.diligence = self.random.uniform(0.65, 1)
        self.memory = self.random.uniform(0.72, 0.96)
        self.pace = self.random.randint(2, MOST_NEW_ITEMS_A_DAY)
        self.usual_hour = self.random.randint(7, 21)
        self.cards: list[Card] = []
        self.version = 0
        self.clock = datetime.min.replace(tzinfo=UTC)

    def study(self, day: date) -> Iterator[Event]:
        if self.cards and self.random.random() > self.diligence:
            return
        cards = self._choose_cards(day)
        usual = datetime.combine(day, time(self.usual_hour), zone_named(self.zone))
        self.clock = usual + timedelta(minutes=self.random.randint(-60, 90))
        started_at, session_id = self.clock, f"ses_{self.stream}-{day:%Y%m%d}"
        yield self._event(
            "LearningSessionStarted", session_id=session_id, session_type="daily", planned_items=len(cards)
        )
        for card in cards:
            yield from self._practise(card, day, session_id)
        yield self._event(
            "LearningSessionCompleted",
            session_id=session_id,
            duration_seconds=round((self.clock - started_at).total_seconds()),
            items_studied=len(cards),
            completion_reason="finished",
        )

    def _choose_cards(self, day: date) -> list[Card]:
        due = sorted((card for card in self.cards if card.due <= day), key=lambda card: card.due)
        new = [Card(number, day) for number in range(len(self.cards), len(DECK))[: self.pace]]
        self.cards += new
        return due[:MOST_REVIEWS_A_DAY] + new

    def _practise(self, card: Card, day: date, session_id: str) -> Iterator[Event]:
        item = {"item_id": item_id(card.number), "progress_id": f"prg_{self.user_id}_{card.number + 1}"}
        self.clock += timedelta(seconds=self.random.randint(2, 15))
        study_type = "Review" if card.interval_days else "FirstTime"
        yield self._event("ItemStudied", **item, session_id=session_id, study_type=study_type)

        quality = self.random.choice((3, 4, 4, 5, 5) if self.random.random() < self.memory else (0, 1, 2, 2))
        response_ms = self.random.randint(600, 2500) + (5 - quality) * 900
        self.clock += timedelta(milliseconds=response_ms)
        yield self._event(
            "ItemRecalled", **item, session_id=session_id, recall_quality=quality, response_time_ms=response_ms
        )

        card.review(quality, day)
        yield self._event(
            "ReviewScheduled",
            **item,
            scheduled_for=self.clock + timedelta(days=card.interval_days),
            interval_days=card.interval_days,
            easiness_factor=card.easiness,
            repetition_number=card.repetitions,
        )

    def _event(self, event_type: str, **fields: Any) -> Event:
        self.version += 1
        return {
            "event_type": event_type,
            "event_id": f"evt_{self.stream}-{self.version}",
            "occurred_at": self.clock,
            "timezone": self.zone,
            "aggregate_id": f"agg_{self.stream}",
            "aggregate_version": self.version,
            "user_id": self.user_id,
            **fields,
        }


def simulate(users: int, days: int, seed: int, last_day: date, now: datetime | None = None) -> Iterator[Event]:
    """Yield events in order of arrival. Their times are datetimes, which `msgspec.json.encode` writes as RFC 3339.

    Events after `now` are left out. They have each learner's highest versions, so leaving them out opens no gap.
    """
    now = now or datetime.now(UTC)
    return (event for event in _whole_days(users, days, seed, last_day) if event["occurred_at"] <= now)


def _whole_days(users: int, days: int, seed: int, last_day: date) -> Iterator[Event]:
    dates = [last_day - timedelta(days=ago) for ago in reversed(range(days))]
    # Part of every id, so that two simulations sent to one journal never give one id to different events.
    run = f"{Random(f'{seed} {dates[0]}').getrandbits(40):010x}"
    yield from _vocabulary(run, dates[0], size=days * MOST_NEW_ITEMS_A_DAY)
    network = Random(run)
    for first in range(1, users + 1, COHORT):
        cohort = [Learner(run, number) for number in range(first, users + 1)[:COHORT]]
        yield from _deliver(((event for learner in cohort for event in learner.study(day)) for day in dates), network)


def simulate_live(numbers: Iterable[int], seed: int, now: Callable[[], datetime]) -> Iterator[Event]:
    """Yield the events of these learners without end. Each event occurs at the time when it is generated.

    No event is late, because the console would warn of its gap until it arrived.
    """
    today = now().date()
    run = f"{Random(f'live {seed} {now()}').getrandbits(40):010x}"
    network = Random(run)
    studying = [_study_every_day(Learner(run, number), today) for number in numbers]
    vocabulary = _vocabulary(run, today, size=len(DECK))

    def day() -> Iterator[Event]:
        yield from islice(vocabulary, 1)
        for _ in range(LIVE_EVENTS_A_DAY):
            yield _shifted_to(next(network.choice(studying)), now())

    return _deliver((day() for _ in count()), network, late_share=0)


def _study_every_day(learner: Learner, first_day: date) -> Iterator[Event]:
    for days in count():
        yield from learner.study(first_day + timedelta(days=days))


def _shifted_to(event: Event, instant: datetime) -> Event:
    due = {"scheduled_for": instant + timedelta(days=event["interval_days"])} if "scheduled_for" in event else {}
    return event | {"occurred_at": instant} | due


def item_id(number: int) -> str:
    return f"itm_{number + 1}"


def _vocabulary(run: str, first_day: date, size: int) -> Iterator[Event]:
    for number, (category, title) in enumerate(DECK[:size]):
        yield {
            "event_type": "VocabularyItemCreated",
            "event_id": f"evt_{run}-{item_id(number)}",
            "occurred_at": datetime.combine(first_day - timedelta(days=1), time(), UTC),
            "item_id": item_id(number),
            "title": title,
            "category": category,
            "tags": ["japanese", category],
        }


def _deliver(days: Iterable[Iterable[Event]], network: Random, late_share: float = LATE_SHARE) -> Iterator[Event]:
    """Every event arrives; a few do so days late, and a few twice."""
    delayed: defaultdict[int, list[Event]] = defaultdict(list)
    for today, events in enumerate(days):
        for event in events:
            draw = network.random()
            if draw >= late_share:
                yield event
            if draw < late_share + REPEATED_SHARE:
                delayed[today + network.randint(0, 3)].append(event)
        yield from delayed.pop(today, ())
    for events in delayed.values():
        yield from events
