"""The longest wait of a second client, who sends one event at a time, during each kind of heavy request."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from random import Random

import httpx
import msgspec

from benchmarks.figures import heading, line, timed
from benchmarks.ground import ROOT, Ground, command
from benchmarks.workloads import Event
from models.events.message import Message
from tasks.ingest import intake
from workers.local.stack.stack import Stack

_MODULES = (str(ROOT / "examples/handles.py"), "benchmarks.slow_rule")
_MOST_IN_A_BODY = 40_000
_numbers = count()


def run(ground: Ground, size: int) -> None:
    heading("the longest wait of one event during a heavy request: at the same server, and in another process")
    with ground.running(("flower",), metrics_port=0, projector_modules=_MODULES) as stack:
        assert stack.settings.api_token
        token = {"Authorization": f"Bearer {stack.settings.api_token.get_secret_value()}"}
        with httpx.Client(base_url=stack.urls["api"], headers=token, timeout=600, trust_env=False) as api:
            for label, earlier, request, outcome in _requests(size):
                for start in range(0, len(earlier), _MOST_IN_A_BODY):
                    _post(api, earlier[start : start + _MOST_IN_A_BODY], "accepted")
                if len(earlier) > 2 * size:
                    command(stack, "wait")
                line(label, _measure(stack, api, request, outcome))
        command(stack, "wait")
        command(stack, "verify", "handles")


def _requests(size: int) -> Iterator[tuple[str, list[Event], list[Event], str]]:
    """Each one's label, the events that come before it, its own, and what must become of those."""
    each, chance = range(size), Random(1)
    recalls = [_recall("ann") for _ in each]
    yield f"{size:,} voids of one user's recalls", [_claim("ann", "ann"), *recalls], [*map(_void, recalls)], "accepted"
    claims = [_claim("bo", f"bo {n}") for n in range(size // 4)]
    yield f"{len(claims):,} voids of one user's claims", claims, [*map(_void, reversed(claims))], "accepted"
    claims = [_claim(f"user {n}", f"handle {n}") for n in each]
    amendments = [_event("projections.Amended", c["user_id"], event=c | {"handle": c["user_id"]}) for c in claims]
    yield f"{size:,} amendments of as many users' claims", claims, amendments, "accepted"
    yield f"{size:,} conflicts", [], [one | {"handle": "other"} for one in claims], "rejected"
    yield f"{size // 4:,} refusals", [], [_claim(f"late {n}", "ann") for n in range(size // 4)], "rejected"
    types = ("".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=20)) for _ in each)
    yield f"{size:,} distinct unknown types", [], [_event(name, "cy") for name in types], "accepted"
    noticed = [_event(f"app{n}.ItemRecalled", "cy") for n in each]
    yield f"{size:,} distinct notices", [], noticed, "accepted"
    gaps = [_recall("dee") | {"aggregate_id": "dee", "aggregate_version": 2 * n + 2} for n in range(5 * size)]
    yield f"{len(gaps):,} gaps", [], gaps, "accepted"
    yield f"{size // 20:,} folds of 20 ms", [], [_event("Pondered", "eve") for _ in range(size // 20)], "accepted"
    history, merge = (
        [_recall("guest") for _ in range(25 * size)],
        _event("projections.Merged", "guest", into_user_id="fay"),
    )
    yield f"a merge of {len(history):,} events", history, [merge], "accepted"
    yield "its unmerge", [], [_void(merge)], "accepted"


def _measure(stack: Stack, api: httpx.Client, request: list[Event], outcome: str) -> str:
    def by_http() -> None:
        _post(api, [_recall("second")], "accepted")

    def directly() -> None:
        intake.append(stack.service, [Message(msgspec.json.encode(_recall("third")))])

    with ThreadPoolExecutor(3) as pool:
        heavy = pool.submit(timed, lambda: _post(api, request, outcome))

        def longest(send: Callable[[], None]) -> float:
            waits = [timed(send)]
            while not heavy.done():
                time.sleep(0.05)
                waits.append(timed(send))
            return max(waits)

        same, other = pool.map(longest, (by_http, directly))
    return f"{same:.2f} s and {other:.2f} s, of the request's {heavy.result():.1f} s"


def _post(api: httpx.Client, events: list[Event], outcome: str) -> None:
    answer = api.post("/api/events", content=msgspec.json.Encoder().encode_lines(events))
    if not answer.is_success or answer.json()[outcome] != len(events):
        raise SystemExit(f"not all of {len(events):,} events were {outcome}: {answer.text[:500]}")


def _event(event_type: str, user_id: str, **fields: object) -> Event:
    envelope = {"event_type": event_type, "event_id": f"e{next(_numbers):09}", "occurred_at": "2025-01-06T09:00:00Z"}
    return envelope | {"user_id": user_id} | fields


def _recall(user_id: str) -> Event:
    return _event("ItemRecalled", user_id, item_id="cat", progress_id="cat", recall_quality=4)


def _claim(user_id: str, handle: str) -> Event:
    return _event("HandleClaimed", user_id, handle=handle)


def _void(target: Event) -> Event:
    return _event("projections.Voided", target["user_id"], voided_event_id=target["event_id"])
