"""A teacher's and a head's reads with a token for their group, among many learners."""

from collections.abc import Iterator
from functools import partial
from random import Random
from statistics import quantiles
from typing import Any

import httpx
import msgspec

from benchmarks.figures import heading, line, timed
from benchmarks.ground import ROOT, Ground, command
from workers.http import tokens
from workers.local.stack.stack import Stack

CLASS, SCHOOL = 30, 10_000
TABLES = ("user_progress_view", "item_progress_view", "learning_stats_daily", "enrolments")
_WARM_UP = 10


def run(ground: Ground, learners: int) -> None:
    heading(f"groups: classes of {CLASS} and schools of {SCHOOL:,}, among {learners:,} learners")
    with (file := ground.folder / "groups.jsonl").open("wb") as out:
        out.writelines(msgspec.json.encode(one) + b"\n" for one in _events(learners))
    with ground.running(("flower",), metrics_port=0, projector_modules=(str(ROOT / "examples/school.py"),)) as stack:
        command(stack, "ingest", file, "--wait")
        ground.vacuum()
        with httpx.Client(base_url=stack.urls["api"], timeout=60, trust_env=False) as api:
            measure(stack, api, "class", CLASS, learners, 300)
            measure(stack, api, "school", SCHOOL, learners, 40)


def _events(learners: int) -> Iterator[dict[str, Any]]:
    """A group's members are spread over the whole table, as their ids would be."""
    for number in range(learners):
        own = {"user_id": f"u{number}", "occurred_at": "2025-01-06T09:00:00Z"}
        ids = {"class_id": number % (learners // CLASS), "school_id": number % (learners // SCHOOL)}
        yield own | {"event_type": "StudentEnrolled", "event_id": f"e{number}"} | ids
        review = {"item_id": f"i{number % 500}", "progress_id": f"p{number}", "recall_quality": 4}
        yield own | {"event_type": "ItemRecalled", "event_id": f"r{number}"} | review


def measure(stack: Stack, api: httpx.Client, group: str, size: int, learners: int, times: int) -> None:
    """Each request is for another group, so that its rows are not in PostgreSQL's buffers already."""
    dice, groups = Random(1), learners // size

    def read(path: str, number: int, headers: dict[str, str]) -> None:
        found = api.get(f"/api/{path}".replace("MEMBER", f"u{number}"), headers=headers).raise_for_status().json()
        users = [row["user_id"] for row in found.get("items", [found])]
        if len(users) < min(size, 100) * ("items" in found) or any(int(one[1:]) % groups != number for one in users):
            raise SystemExit(f"{path} gave the {group} {number} the rows of {users}")

    for path in (*(f"tables/{name}" for name in TABLES), "users/MEMBER/progress"):
        numbers = [dice.randrange(groups) for _ in range(_WARM_UP + times)]
        seconds = [timed(partial(read, path, one, _headers(stack, f"{group}:{one}"))) for one in numbers]
        cuts = quantiles(seconds[_WARM_UP:], n=100)
        line(f"{group}: /{path}", f"p50 {cuts[49] * 1000:.1f} ms, p95 {cuts[94] * 1000:.1f} ms, of {times}")


def _headers(stack: Stack, claim: str) -> dict[str, str]:
    claims = tokens.read_groups(stack.service.registry.groups, [claim])
    return {"Authorization": f"Bearer {tokens.mint(stack.service.settings, ['read'], 3600, None, None, claims)}"}
