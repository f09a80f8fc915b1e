"""Erasing one person who has many merged ids, and then everyone else for inactivity, while an app appends."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from time import sleep

import msgspec

from benchmarks.figures import heading, line, percentiles, timed
from benchmarks.ground import Ground, command
from benchmarks.workloads import WIDE, write_lines
from models.events.message import Message
from tasks.ingest import intake

_IDS = 500


def run(ground: Ground, events: int) -> None:
    heading("erasure")
    wide = replace(WIDE, name="erased", users=events // 40)
    with ground.running() as stack, ThreadPoolExecutor(1) as pool:
        service, waits = stack.service, list[float]()
        command(stack, "ingest", wide.write(ground.folder, events), "--wait")
        command(stack, "ingest", write_lines(ground.folder / "guests.jsonl", _guests()), "--wait")
        line(f"one person with {_IDS} merged ids", f"{timed(lambda: command(stack, 'erase', 'host', '--yes')):.1f} s")
        erasing = pool.submit(timed, lambda: command(stack, "erase", "--inactive-days", 365, "--yes"))
        for number in count():
            started = _event("LearningSessionStarted", f"new-{number}", "active", session_id=f"s{number}")
            waits.append(timed(lambda: intake.append(service, [Message(started)])))  # noqa: B023
            if erasing.done():
                break
            sleep(0.02)
        line(f"{wide.users:,} inactive people with {events:,} events", f"{erasing.result():.1f} s")
        line("an append meanwhile", f"{percentiles(waits)}; the longest {max(waits) * 1000:,.0f} ms")
        if service.database.value("SELECT count(*) FROM item_progress_view"):
            raise SystemExit("rows of inactive people are left")
        command(stack, "verify")


def _guests() -> Iterator[bytes]:
    for guest in (f"guest-{number}" for number in range(_IDS)):
        yield _event("LearningSessionStarted", f"of-{guest}", guest, session_id=guest)
        yield _event("projections.Merged", f"merge-{guest}", guest, into_user_id="host")


def _event(event_type: str, event_id: str, user_id: str, **fields: str) -> bytes:
    envelope = {"event_type": event_type, "event_id": event_id, "occurred_at": datetime.now(UTC), "user_id": user_id}
    return msgspec.json.encode(envelope | fields)
