"""A device that syncs one learner's rows: the bytes of the first and a later sync, and the time of each."""

import json
from dataclasses import replace
from itertools import islice
from time import perf_counter

import httpx
import psutil

from benchmarks.figures import heading, line, spread
from benchmarks.ground import Ground, command
from benchmarks.workloads import DEEP

TABLES = ["user_progress_view", "item_progress_view", "review_calendar_view", "learning_session_view"]
TABLES += ["learning_stats_daily", "user_streak_view"]


def run(ground: Ground, events: int, rounds: int) -> None:
    heading(f"sync: one learner with {events:,} events, and then 20 more reviews")
    workload = replace(DEEP, name="sync", users=1)
    with ground.running(("flower",), metrics_port=0) as stack:
        command(stack, "ingest", workload.write(ground.folder, events), "--wait")
        headers = {"Authorization": f"Bearer {stack.environment['API_TOKEN']}"}
        url = f"http://127.0.0.1:{stack.settings.metrics_port}"
        with httpx.Client(base_url=url, headers=headers, trust_env=False) as api:
            recalls = (one for one in islice(workload.lines(), events, None) if b'"ItemRecalled"' in one)
            measure(api, psutil.Process(stack.children["api"].pid), list(islice(recalls, 20)), rounds * 5)


def measure(api: httpx.Client, server: psutil.Process, later: list[bytes], times: int) -> None:
    def sync(label: str, body: dict[str, object]) -> httpx.Response:
        cpu, seconds = sum(server.cpu_times()[:2]), []
        for _ in range(times):
            started, response = perf_counter(), api.post("/api/sync", json=body).raise_for_status()
            seconds.append((perf_counter() - started) * 1000)
        used = (sum(server.cpu_times()[:2]) - cpu) / times * 1000
        rows = sum(len(one["rows"]) for one in response.json()["tables"].values())
        sizes = f"{len(response.request.content):,} + {len(response.content):,} ({response.num_bytes_downloaded:,})"
        line(f"{label}: request + answer (in gzip)", f"{sizes} bytes, {rows:,} rows")
        line(f"{label}: time; the server's CPU", f"{spread(seconds, 'ms')}; {used:.0f} ms")
        return response

    asked = {"tables": TABLES, "user_id": json.loads(later[0])["user_id"]}
    first = sync("first", asked)
    position = api.post("/api/events", content=b"\n".join(later)).json()["position"]
    api.get("/api/wait", params={"position": position}).raise_for_status()
    second = sync("later", asked | {"cursor": first.json()["cursor"]})
    line("later, of the first answer", f"{len(second.request.content + second.content) / len(first.content):.1%}")
