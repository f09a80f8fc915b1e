"""The manual's recipe for sharding: two deployments share the users, and one user moves while events flow."""

from concurrent.futures import ThreadPoolExecutor
from zlib import crc32

import msgspec
import pytest

from models.events.message import Message
from tasks.pubsub.publishing import publish
from tests.doubles.pubsub_fixtures import Project, pubsub  # noqa: F401
from tests.events import PARSER, simulated, voided
from tests.site import PROJECTIONS, ROOT, until

MOVER, DIFFICULTY = "usr_3", ROOT / "examples/difficulty.py"
SUMS = "SELECT item_id, learners, recalls, misses FROM item_difficulty"


@pytest.mark.slow
def test_the_union_of_two_shards_is_what_one_deployment_gives_though_a_user_moves(new_site, redis_server, pubsub):  # noqa: F811
    events = simulated(users=8, days=4)
    target = next(one for one in events if one.get("user_id") == MOVER and one["event_type"] == "ItemRecalled")
    events.append(voided(target))  # It goes to the new shard, perhaps before its target has been copied there.
    projects = [pubsub, Project(pubsub.double.host)]
    shards = [new_site(REDIS_URL=f"{redis_server.url[:-1]}{number}", **projects[number].env) for number in range(2)]
    for shard in shards:
        shard.load(DIFFICULTY)
        shard.cli("pubsub", "setup")
        shard.worker()
        shard.beat()
        shard.start("bridge", *PROJECTIONS, "bridge")
    homes = {one["user_id"]: crc32(one["user_id"].encode()) % 2 for one in events if "user_id" in one}
    old, new = shards[homes[MOVER]], shards[1 - homes[MOVER]]

    def send(some):
        for one in some:
            for number in [homes[one["user_id"]]] if "user_id" in one else range(2):
                publish(projects[number], PARSER, [Message(msgspec.json.encode(one))])

    send(first := events[: len(events) // 2])
    assert all(any(one.get("user_id") == MOVER for one in half) for half in (first, events[len(first) : -1]))
    homes[MOVER] = shards.index(new)
    with ThreadPoolExecutor(1) as pool:
        flowing = pool.submit(send, events[len(first) :])
        sent_there = {one["event_id"] for one in first if one.get("user_id") == MOVER}
        until(lambda: len(old.json("events", "list", "--user", MOVER, "--limit", 10_000)) == len(sent_there))
        new.run("ingest", "-", input=old.run("events", "export", "--user", MOVER).stdout)
        old.run("erase", MOVER, "--yes")
        flowing.result()
    until(lambda: not any(pubsub.double.unacked(project.subscriptions[0]) for project in projects))
    whole = new_site(REDIS_URL=f"{redis_server.url[:-1]}2")
    whole.load(DIFFICULTY)
    whole.append(events)
    whole.project()
    for shard in shards:
        shard.cli("wait")
        shard.cli("verify")
    for name, rows in whole.tables().items():
        parts = [shard.rows(name) for shard in shards]
        assert all(parts), name
        union = parts[0] if name == "item_mapping" and parts[0] == parts[1] else parts[0] + parts[1]
        assert sorted(map(repr, union)) == sorted(map(repr, rows)), name
    added = {}
    for item, *sums in (row for shard in shards for row in shard.sql(SUMS)):
        added[item] = [one + other for one, other in zip(sums, added.get(item, (0, 0, 0)), strict=True)]
    assert added == {item: sums for item, *sums in whole.sql(SUMS)}
