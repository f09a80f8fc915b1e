"""Many subscribers to rows in steady traffic: the time from a commit to the client, and the server's memory."""

import re
import resource
import selectors
import socket
from bisect import bisect_left
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice
from multiprocessing import get_context
from multiprocessing.connection import Connection
from time import perf_counter

from benchmarks import traffic, usage
from benchmarks.figures import heading, line, percentiles
from benchmarks.ground import Ground, command
from benchmarks.latency import RATE
from benchmarks.workloads import WIDE
from models.events.keys import lane_of, user_key
from workers.local.stack.stack import Stack

_TOTALS = re.compile(rb'"table":"user_item_totals".*?"user_id":"(\w+)".*?"total_reviews":([0-9]+)')
_RECALL = re.compile(rb'"ItemRecalled".*?"user_id":"(\w+)"')


def run(ground: Ground, subscribers: int, seconds: float) -> None:
    heading(f"live rows: {subscribers:,} subscribers, each to two tables of their own user, at {RATE:,} events/s")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    workload, stored = replace(WIDE, name="live", users=subscribers), subscribers * 50
    with ground.running(("flower",), metrics_port=0) as stack:
        command(stack, "ingest", workload.write(ground.folder, stored), "--wait")
        recalls = Counter(found[1] for one in islice(workload.lines(), stored) if (found := _RECALL.search(one)))
        lines = islice(workload.lines(), stored, None)
        lines, (pipe, theirs) = chain([next(lines)], lines), get_context("fork").Pipe()
        memory = [usage.resident_mb([stack.children["api"].pid])]
        get_context("fork").Process(target=_subscribe, args=[stack, list(recalls), theirs], daemon=True).start()
        pipe.recv()
        with traffic.watching(stack.service) as seen:
            appends = list[traffic.Append]()
            for _ in range(2):
                appends += traffic.steady(stack.service, lines, RATE, lambda gone: gone > seconds / 2)
                memory.append(usage.resident_mb([stack.children["api"].pid]))
        pipe.send("stop")
        arrivals, delays = pipe.recv(), []
        for append in appends:
            for position, text in enumerate(append.lines, append.position - len(append.lines) + 1):
                if found := _RECALL.search(text):
                    recalls[user := found[1]] += 1
                    lane, own = seen["progress", lane_of(user_key(user.decode()), 2)], arrivals[user]
                    delays.append(own[bisect_left(own, (recalls[user],))][1] - lane[bisect_left(lane, (position,))][1])
    line("from the commit to the client", percentiles(delays))
    line("the server's memory: before, halfway, at the end", ", ".join(f"{one:.0f} MB" for one in memory))


def _subscribe(stack: Stack, users: list[bytes], pipe: Connection) -> None:
    """Bare sockets in a process of their own. It answers with when each user's count of reviews arrived."""
    arrivals: dict[bytes, list[tuple[int, float]]] = {}
    with ExitStack() as cleanup, selectors.DefaultSelector() as selector:
        for user in users:
            link = cleanup.enter_context(socket.create_connection(("127.0.0.1", stack.settings.metrics_port), 30))
            path = f"/api/live?table=user_item_totals&table=item_progress_view&user_id={user.decode()}"
            token = stack.environment["API_TOKEN"]
            link.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n".encode())
            selector.register(link, selectors.EVENT_READ, link.recv)
        announced = False
        while (ready := selector.select(1)) or not pipe.poll():
            for key, _ in ready:
                for user, reviews in _TOTALS.findall(key.data(2**18)):
                    arrivals.setdefault(user, []).append((int(reviews), perf_counter()))
            if not announced and (announced := len(arrivals) == len(users)):
                pipe.send("ready")
    pipe.send(arrivals)
