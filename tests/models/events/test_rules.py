"""The small rules that everything else stands on: latest, study days, gaps and keys."""

from datetime import UTC, date, datetime, timedelta
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models import Calendar, Event, RetryPolicy
from models.events.calendar import offset_periods
from models.events.gaps import still_missing
from models.events.keys import digest_of, slot_of, user_of

EVENTS = st.builds(
    Event,
    event_id=st.text("aZ é~😀\uffff", min_size=1, max_size=2),
    occurred_at=st.sampled_from(
        ["1970-01-01T00:00:00Z", "2024-03-01T09:00:00Z", "2024-03-01T18:00:00+09:00", "2024-03-01T09:00:00.000001Z"]
    ).map(datetime.fromisoformat),
    aggregate_version=st.sampled_from([None, 0, 9, 10, 2**31 - 1]),
)


@given(EVENTS, EVENTS)
def test_the_stamp_sorts_by_version_then_time_then_id(one, other):
    def latest(event):
        return event.aggregate_version or 0, event.occurred_at, event.event_id

    assert (one.stamp < other.stamp) == (latest(one) < latest(other))
    assert (one.time_stamp < other.time_stamp) == (latest(one)[1:] < latest(other)[1:])


@pytest.mark.parametrize(
    ("calendar", "instant", "zone", "day"),
    [
        (Calendar(), "2024-03-01T23:59:59Z", None, "2024-03-01"),
        (Calendar(), "2024-03-02T08:00:00+09:00", None, "2024-03-01"),
        (Calendar("Asia/Tokyo"), "2024-03-01T15:00:00Z", None, "2024-03-02"),
        (Calendar("Asia/Tokyo"), "2024-03-01T15:00:00Z", "America/Lima", "2024-03-01"),
        (Calendar(), "2024-03-01T18:15:00Z", "Asia/Kathmandu", "2024-03-02"),
        (Calendar("UTC", 4), "2024-03-01T03:59:59Z", None, "2024-02-29"),
        (Calendar("UTC", 4), "2024-03-01T04:00:00Z", None, "2024-03-01"),
        # The day starts at 04:00 on the wall, though three hours have passed since midnight, or five.
        (Calendar("America/New_York", 4), "2024-03-10T04:00:00-04:00", None, "2024-03-10"),
        (Calendar("America/New_York", 4), "2024-11-03T03:59:59-05:00", None, "2024-11-02"),
        (Calendar(), "1970-01-01T00:00:00Z", "America/Lima", "1969-12-31"),
    ],
)
def test_the_study_day_goes_by_the_wall_clock(calendar, instant, zone, day):
    assert calendar.study_day(datetime.fromisoformat(instant), zone) == date.fromisoformat(day)


def test_a_zones_changes_are_found_to_the_second():
    year = datetime(2024, 1, 1, tzinfo=UTC), datetime(2025, 1, 1, tzinfo=UTC)
    assert list(offset_periods("Australia/Lord_Howe", *year)) == [
        (None, timedelta(hours=11)),
        (datetime(2024, 4, 6, 15, tzinfo=UTC), timedelta(hours=10.5)),
        (datetime(2024, 10, 5, 15, 30, tzinfo=UTC), timedelta(hours=11)),
    ]


@given(st.integers(1, 10), st.integers(0, 10), st.lists(st.integers(0, 25)))
def test_what_is_still_missing_is_the_run_less_what_arrived(first, length, received):
    runs = list(still_missing((first, first + length), sorted(received)))
    left = [version for start, end in runs for version in range(start, end + 1)]
    assert left == [version for version in range(first, first + length + 1) if version not in received]
    assert all(end + 1 < start for (_, end), (start, _) in pairwise(runs))


def test_the_hashes_that_are_stored_stay_as_they_are():
    assert (slot_of("user:ann"), digest_of("user:ann").hex()) == (201, "1cb751b80a7ee63647a7fa6a8db065ed")


def test_only_a_users_key_names_a_user():
    assert (user_of("user:item:7"), user_of("item:user:7")) == ("item:7", None)


def test_retries_wait_longer_each_time_and_then_end():
    policy = RetryPolicy(retries=3, first_delay=1, last_delay=9)
    assert [policy.delay(attempts) for attempts in (1, 2, 3, 4)] == [1, 3, 9, None]
    assert RetryPolicy(retries=0).delay(1) is None
