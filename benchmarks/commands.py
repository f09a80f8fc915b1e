"""How long the commands take to start, and how much CPU the idle service uses."""

import os
import subprocess
from time import perf_counter, sleep

from benchmarks import usage
from benchmarks.figures import heading, line, spread, timed
from benchmarks.ground import Ground, command
from benchmarks.pubsub import bridged
from benchmarks.workloads import WIDE
from workers.local.stack.stack import PROJECTIONS


def run(ground: Ground, events: int, idle_seconds: float, rounds: int) -> None:
    heading(f"commands; and idling, with {events:,} events stored")
    asking = [
        timed(lambda: subprocess.run([*PROJECTIONS, "--help"], check=True, capture_output=True)) for _ in range(9)
    ]
    line("projections --help", spread(asking, "s", 2))
    line("projections up, on an empty folder", spread([_up(ground, f"up-{n}") for n in range(rounds)], "s", 1))
    line("projections up, again", spread([_up(ground, f"up-{n}") for n in range(rounds)], "s", 1))
    with bridged(ground) as (stack, _):
        command(stack, "ingest", WIDE.write(ground.folder, events), "--wait")
        pids = {name: child.pid for name, child in stack.children.items()}
        pids |= {"PostgreSQL": ground.postgres.pid, "Redis": ground.redis.pid}
        sleep(idle_seconds)  # Autovacuum runs once a minute.
        before = usage.cpu_seconds(pids)
        sleep(idle_seconds)
        used = usage.cpu_seconds(pids) - before
    parts = ", ".join(f"{name} {seconds / idle_seconds:.1%}" for name, seconds in used.items())
    line(f"idle for {idle_seconds:g} s, share of a core", f"{used.total() / idle_seconds:.1%}: {parts}")


def _up(ground: Ground, name: str) -> float:
    """The stack is ready when it has written its `env` file."""
    folder, started = ground.folder / name, perf_counter()
    environment = os.environ | {"PROJECTIONS_DATA_DIR": str(folder)}
    with subprocess.Popen(
        [*PROJECTIONS, "up"], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as up:
        try:
            while not (folder / "env").exists():
                if up.poll() is not None:
                    raise SystemExit(f"projections up ended with status {up.returncode}")
                sleep(0.02)
            return perf_counter() - started
        finally:
            up.terminate()
