import json

import pytest

from tests.events import created, recalled, scheduled


def test_show_at_gives_the_read_models_as_they_were(site):
    days = [recalled(at=f"2024-03-0{day}T09:00:00Z") for day in (1, 2, 3, 6)]
    site.append([created(), days[0], scheduled(due="2024-03-04T09:00:00Z"), *days[2:], days[1]])
    site.project()
    now = site.tables()

    def at(point):
        row = site.json("show", "ann", "--at", point)["progress"]
        return [row[name] for name in ("total_reviews", "longest_streak", "current_streak", "items_due_today")]

    assert at("2024-03-02T09:00:00Z") == [2, 2, 2, 0]
    assert at("2024-03-04") == [3, 3, 3, 1]
    assert at("2024-03-05 00:00Z") == [3, 3, 0, 0]
    assert at(5) == [3, 1, 0, 0]
    assert site.json("show", "ann", "--at", 6) == site.json("show", "ann")
    assert "猫" in site.cli("show", "ann", "--at", "2024-03-04").stdout
    assert len(site.json("show", "ann", "--at", 4, "--table", "learning_stats_daily")) == 2
    assert site.tables() == now


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nobody"], "no progress for the user 'nobody'"),
        (["ann", "--at", "2020-01-01"], "at that point"),
        (["ann", "--at", "2024-03-01T09:00"], "no UTC offset"),
        (["ann", "--at", "tuesday"], "no time or position"),
        (["ann", "--at", 99], "head is at 1"),
        (["ann", "--table", "pg_authid"], "not a table of users"),
        (["\udc80"], "surrogate"),
    ],
)
def test_show_says_what_is_wrong_with_a_request(site, arguments, words):
    site.append([recalled()])
    site.project()
    assert words in site.cli("show", *arguments, status=1).stderr


def test_history_tells_which_event_broke_the_streak(site):
    site.append(recalled(item=f"item {day}", at=f"2024-03-0{day}T09:00:00Z") for day in (1, 2, 4))
    site.project()

    assert "latest_streak 2 -> 1" in site.cli("history", "ann", "--item", "item 4").stdout
    steps = [json.loads(line) for line in site.cli("history", "ann", "--json").stdout.splitlines()]
    streaks = [one["columns"]["latest_streak"] for step in steps for one in step["changes"] if "days" in one["table"]]
    assert [streak["after"] for streak in streaks] == [1, 2, 1]
    assert not any("runs" in one["columns"] for step in steps for one in step["changes"]), "it is only bookkeeping"


def test_a_users_text_stays_text_in_queries_and_on_the_terminal(site):
    user = "%s '; \\ \x1b[2J\n%(x)s"
    site.append([recalled(user, item=user)])
    site.project()

    for arguments in (["show", user], ["show", user, "--at", 1], ["history", user]):
        output = site.cli(*arguments).stdout
        assert "%s '; \\ \\x1b[2J\\n%(x)s" in output
        assert "\x1b" not in output
