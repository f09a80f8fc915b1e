"""The driver computes each row's key once, and gives each fold the right rows whatever has failed before."""

import pytest
from msgspec import json

from models import Calendar, Event, Id, Projector, Row
from models.events.message import Entry
from models.projection.driver import Driver

computed = []
tallies = Projector("tallies")


class Tallied(Event):
    user_id: Id
    topic: Id


class TopicTally(Row):
    table = "topic_tallies"

    user_id: str
    subject: str
    count: int = 0

    @staticmethod
    def subject_of(event: Tallied, calendar: Calendar) -> str:
        computed.append(event.event_id)
        return event.topic


class UserTally(Row):
    table = "user_tallies"

    user_id: str
    topics: list[str] = []


@tallies.on
def tallied(event: Tallied, topic: TopicTally, user: UserTally) -> None:
    topic.count += 1
    user.topics.append(event.topic)


@pytest.fixture
def driver():
    computed.clear()
    return Driver(tallies, Calendar(), on_failure=lambda entry, error: None)


def decoded(driver, *sent):
    def entry(position, user, topic):
        fields = {"event_id": f"e{position}", "occurred_at": "2026-01-01T00:00:00Z", "user_id": user, "topic": topic}
        return Entry(position, f"user:{user}", "Tallied", json.encode(fields).decode())

    return list(driver.decode(entry(position, *one.split()) for position, one in enumerate(sent, 1)))


def topics(driver):
    return {key[0]: row.topics for key, row in driver.rows[tallies.tables[1]].items()}


def test_the_keys_that_loaded_the_rows_are_not_computed_again(driver):
    driver.keys(events := decoded(driver, "ann verbs", "bob nouns", "ann kanji"))
    driver.apply(events)
    assert (computed, topics(driver)) == (["e1", "e2", "e3"], {"ann": ["verbs", "kanji"], "bob": ["nouns"]})


def test_an_event_that_is_left_out_shifts_no_other_event_s_rows(driver):
    driver.keys(events := decoded(driver, "ann verbs", "bob nouns", "cy kanji"))
    driver.apply([events[0], events[2]])
    assert topics(driver) == {"ann": ["verbs"], "cy": ["kanji"]}


def test_a_row_that_cannot_be_read_shifts_no_other_event_s_rows(driver):
    driver.keys(events := decoded(driver, "ann verbs", "bob nouns", "cy kanji"))
    driver.rows[tallies.tables[0]].stored[("ann", "verbs")] = "not a row"
    assert driver.apply(events) == {"user:ann"}
    assert topics(driver) == {"bob": ["nouns"], "cy": ["kanji"]}
