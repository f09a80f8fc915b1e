"""Voids: many over many users, and one in a long history. Also `history --item` on that history."""

from dataclasses import replace
from itertools import islice

import msgspec

from benchmarks.figures import heading, line, timed
from benchmarks.ground import Ground, command
from benchmarks.workloads import WIDE, Event, Workload, write_lines


def run(ground: Ground, events: int) -> None:
    heading("corrections")
    wide = replace(WIDE, name="voided", users=events // 40)
    _void(ground, wide, events, events // 4, f"over {wide.users:,} users with {events:,} events")
    _void(
        ground,
        Workload("long", users=1, items=10_000, novelty=0.3),
        events // 4,
        1,
        f"in a history of {events // 4:,} events",
    )


def _void(ground: Ground, workload: Workload, events: int, voids: int, where: str) -> None:
    recalls = [one for one in islice(workload.events(), events) if one["event_type"] == "ItemRecalled"][-voids:]
    file = write_lines(ground.folder / "voids.jsonl", map(_void_of, recalls))
    with ground.running() as stack:
        command(stack, "ingest", workload.write(ground.folder, events), "--wait")
        if workload.users == 1:
            seconds = timed(lambda: command(stack, "history", recalls[0]["user_id"], "--item", recalls[0]["item_id"]))
            line(f"history --item {where}", f"{seconds:.1f} s")
        reviews = "SELECT sum(total_reviews) FROM item_progress_view"
        before = stack.service.database.value(reviews)
        seconds = timed(lambda: command(stack, "ingest", file, "--wait"))
        if before - stack.service.database.value(reviews) != len(recalls):
            raise SystemExit("the voids did not take back as many reviews")
        command(stack, "verify")
    line(f"{len(recalls):,} voided {where}", f"{seconds:.1f} s")


def _void_of(event: Event) -> bytes:
    named = {
        "event_type": "projections.Voided",
        "event_id": f"void-{event['event_id']}",
        "voided_event_id": event["event_id"],
    }
    return msgspec.json.encode(named | {name: event[name] for name in ("occurred_at", "user_id")})
