"""A stream follows its user through a merge, and shows nothing of the other person once the merge is voided."""

from contextlib import contextmanager
from itertools import islice

import pytest

from tests.events import merged, recalled, voided
from tests.workers.http.serving import bearing, listening, serving, socket_to
from tests.workers.http.test_stream import ECHO


@pytest.fixture(scope="module")
def api(site):
    (module := site.folder / "merged_echo.py").write_text(ECHO)
    with serving(site, PROJECTOR_MODULES=module, TIMING__ROW_RECHECK=3600) as api:
        yield api


def token_of(user):
    return bearing("read", sub=user)["Authorization"].removeprefix("Bearer ")


@contextmanager
def recalls(api, transport, token_user, **query):
    """The ids of the recalls that the stream tells of."""
    query["event_type"] = "ItemRecalled"
    if transport == "socket":
        with socket_to(api, "&".join(map("=".join, query.items())), token_of(token_user)) as (_, frames):
            assert next(frames)["event"] == "ready"
            yield map(_id_in, frames)
    else:
        with listening(api, bearing("read", sub=token_user), **query) as frames:
            yield map(_id_in, frames)


def _id_in(frame):
    return (frame["data"].get("event") or frame["data"]["update"])["event_id"]


def send(site, *users):
    site.append(events := [recalled(user) for user in users])
    return [one["event_id"] for one in events]


@pytest.mark.parametrize(("source", "transport"), [("journal", "events"), ("echo", "socket")])
def test_events_and_updates_follow_a_merge_and_its_void(site, api, source, transport):
    guest, account = f"guest-{source}", f"account-{source}"
    start = str(site.append([recalled("other")]).position)
    with recalls(api, transport, guest, source=source) as own:
        before = send(site, guest)
        assert [next(own)] == before
        site.append([merge := merged(guest, account)])
        with recalls(api, transport, guest, source=source, user_id=account) as borrowed:
            during = send(site, guest, account)
            assert list(islice(own, 2)) == list(islice(borrowed, 2)) == during
            with recalls(api, transport, account, source=source, after=start) as resumed:
                assert list(islice(resumed, 3)) == before + during
            site.append([voided(merge)])
            after = send(site, account, guest)
            assert next(own) == next(borrowed) == after[1]
    with recalls(api, transport, account, source=source, after=start) as resumed:
        assert list(islice(resumed, 2)) == [during[1], after[0]]


def test_a_guest_s_stream_gets_the_merge_itself_in_order(site, api):
    with listening(api, source="journal", user_id="gus") as frames:
        site.append([recalled("gus")])
        site.append([merged("gus", "gustav")])
        site.append([recalled("gustav")])
        types = [frame["data"]["event_type"] for frame in islice(frames, 4)]
    assert types == ["ItemRecalled", "projections.Merged", "projections.Moved", "ItemRecalled"]


def test_rows_follow_a_merge_and_its_void(site, api):
    def step(*events):
        site.append(events)
        site.project()

    def wait_for(wanted):
        while {(row["user_id"], row["item_id"]) for row in rows.values()} != wanted:
            update = next(frames)["data"]
            assert "secret" not in str(update["rows"])
            rows.update(update["rows"])
            for row_id in update["deleted"]:
                del rows[row_id]

    rows = {}
    step(recalled("gia", "cat"), recalled("ada", "dog"))
    with socket_to(api, "table=item_progress_view", token_of("gia")) as (_, frames):
        wait_for({("gia", "cat")})
        step(merge := merged("gia", "ada"))
        wait_for({("ada", "cat"), ("ada", "dog")})
        step(voided(merge), recalled("ada", "secret"))
        wait_for({("gia", "cat")})
