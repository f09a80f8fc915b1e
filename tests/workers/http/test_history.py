"""The routes for a user's history and earlier states."""

import pytest

from tests.events import amended, completed, merged, recalled, scheduled, started, voided
from tests.workers.http.serving import answer, bearing, refusal
from tests.workers.http.studying import arrive, review, study


def explained(site, api, user, at, **options):
    site.project()
    return answer(api.get(f"/api/users/{user}/state", params={"at": at, "explain": True}, **options))


def run_of(state):
    return [state["streak"][name] and int(state["streak"][name][-2:]) for name in ("first", "last", "missed")]


def streaks(state):
    """As the journal gives it now, and as it was known then."""
    return [one and one["current_streak"] for one in (state["progress"], state["streak"]["as_known"])]


def revisions(state):
    found = state["streak"]["revisions"]
    return sorted((int(one["date"][-2:]), one["cause"], one["other"], int(one["received_at"][8:10])) for one in found)


def test_a_state_names_its_day_and_zone_and_explains_the_streak_on_request(site, api):
    study(site, "ada", [1, 2, 3, 4, 6, 7, 8, 10])
    state = explained(site, api, "ada", "8 Mar 2024")

    assert (state["at"], state["date"], state["timezone"]) == (
        "2024-03-08T22:59:59.999999Z",
        "2024-03-08",
        "Europe/Berlin",
    )
    assert (streaks(state), run_of(state), revisions(state)) == ([3, 3], [6, 8, 5], [])
    assert [one["reviews"] for one in state["streak"]["days"][-8:]] == [1, None, 1, 1, 1, None, 1, None]
    assert answer(api.get("/api/users/ada/state?at=2024-03-08")) == state | {"streak": None}
    for at, run in (("2024-03-05", [1, 4, None]), ("2024-03-31", [10, 10, 11]), ("2024-02-29", [None] * 3)):
        assert run_of(explained(site, api, "ada", at)) == run
    assert "outside the years" in refusal(api.get("/api/users/ada/state?at=9999-12-31"), 422)


def test_a_late_event_gives_both_streaks_and_the_break_is_shown_however_long_ago_it_was(site, api):
    study(site, "bea", [1, 3, 4, 5, 6, *range(8, 26)])
    position = site.value("SELECT position FROM projection_engine.head")
    arrive(site, 27, review("bea", 7))
    state = explained(site, api, "bea", "2024-03-25")

    assert (streaks(state), run_of(state), revisions(state)) == ([23, 18], [3, 25, 2], [(7, "late", None, 27)])
    days = {int(one["date"][-2:]): one for one in state["streak"]["days"]}
    assert list(days) == [1, 2, 3, 6, 7, 8, *range(15, 29)]
    assert (days[7]["reviews"], days[7]["studied_as_known"]) == (1, False)
    assert run_of(explained(site, api, "bea", position)) == [8, 25, 7]


def test_corrections_are_listed_on_the_days_that_they_change(site, api):
    sent = study(site, "cy", range(1, 9))
    moved = amended(sent[3], timezone="UTC")
    arrive(site, 20, voided(sent[5], reason="SECRET"), moved, amended(sent[7], recall_quality=0), voided(sent[8]))
    arrive(site, 21, amended(sent[8], "2024-04-02T00:00:00Z"))
    state = explained(site, api, "cy", "2024-03-08", headers=bearing("read", sub="cy"))

    assert (streaks(state), run_of(state)) == ([3, 8], [6, 8, 5])
    assert revisions(state) == [
        (2, "moved here", "2024-03-03", 20),
        (3, "moved away", "2024-03-02", 20),
        (5, "voided", None, 20),
        (7, "amended", None, 20),
        (8, "restored", None, 21),
    ]
    assert "SECRET" not in str(state)


def test_a_merge_counts_as_known_only_from_when_it_arrived(site, api):
    study(site, "guest", [1, 2])
    study(site, "di", [3, 4])
    arrive(site, 5, merged("guest", "di"))
    before, after = (explained(site, api, "guest", f"2024-03-0{day}") for day in (4, 5))

    assert (streaks(before), streaks(after)) == ([4, 2], [4, 4])
    assert revisions(before) == [(1, "merged", "guest", 1), (2, "merged", "guest", 2)]


def test_a_day_whose_events_are_not_applied_yet_says_so(site, api):
    study(site, "hal", [1])
    site.project()
    study(site, "hal", [2])
    state = answer(api.get("/api/users/hal/state?at=2024-03-03&explain=true"))

    assert (run_of(state), revisions(state)) == ([1, 1, 2], [(2, "waiting", None, 2)])


def test_a_completion_belongs_to_the_day_on_which_its_session_ended(site, api):
    arrive(site, 2, completed("ed", at="2024-03-02T09:00:00Z", ended_at="2024-03-01T09:00:00Z"))
    state = explained(site, api, "ed", "2024-03-02")

    assert (run_of(state), revisions(state)) == ([1, 1, None], [(1, "late", None, 2)])


@pytest.mark.parametrize("narrowed", [{}, {"item_id": "dog"}, {"table": "learning_session_view"}])
def test_the_newest_first_gives_the_same_steps_in_reverse(site, api, narrowed):
    user = f"flo{len(str(narrowed))}"
    events = [started(user, "a"), started(user, "b"), *(recalled(user, item) for item in ["dog", "cat"] * 7)]
    site.append([*events, started(user, "c"), scheduled(user), voided(events[2])])
    site.project()
    path, newest, last = f"/api/users/{user}/history", [], {}

    while last.get("to_position", 1):
        page = answer(api.get(path, params=narrowed | last | {"order": "newest", "limit": 2}))
        newest, last = newest + page["items"], {"to_position": page["next_position"]}

    assert len(newest) > 2 and newest[::-1] == answer(api.get(path, params=narrowed))["items"]


def test_a_step_has_its_arrival_its_day_and_its_new_values_but_no_note_for_a_user(site, api):
    sent = study(site, "gil", [2])[2]
    arrive(site, 9, amended(sent, recall_quality=1, timezone="UTC") | {"reason": "SECRET", "author": "SECRET"})
    site.project()
    history = api.get("/api/users/gil/history", headers=bearing("read", sub="gil"))
    step = answer(history)["items"][0]

    assert (step["received_at"], step["study_day"], step["timezone"]) == ("2024-03-02T12:00:00Z", "2024-03-01", "UTC")
    assert step["amended"]["recall_quality"] == {"before": 4, "after": 1}
    assert "SECRET" not in history.text
