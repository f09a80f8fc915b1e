"""`python -m benchmarks [PART...]`."""

import os
import platform
from collections.abc import Callable

import click

from benchmarks import (
    appends,
    archive,
    cache,
    commands,
    corrections,
    derived,
    erasure,
    fairness,
    fleet,
    groups,
    inbox,
    latency,
    live_rows,
    pubsub,
    reactions,
    rollups,
    scale,
    soak,
    sync,
    throughput,
    tuning,
)
from benchmarks.ground import Ground, ground
from benchmarks.workloads import DEEP, WIDE

# Each part is called with the servers (a `Ground`), the number of events and the number of rounds.
PARTS: dict[str, Callable[[Ground, int, int], object]] = {
    "throughput": throughput.run,
    "pubsub": lambda on, events, rounds: [pubsub.run(on, load, events // 4, rounds) for load in (DEEP, WIDE)],
    "latency": lambda on, events, _: latency.run(on, events, events / 20_000),
    "inbox": lambda on, events, rounds: inbox.run(on, events // 8, rounds),
    "commands": lambda on, _, rounds: commands.run(on, rounds),
    "corrections": lambda on, events, _: corrections.run(on, events),
    "erasure": lambda on, events, _: erasure.run(on, events),
    "fairness": lambda on, events, _: fairness.run(on, events // 100),
    "rollups": rollups.run,
    "derived": derived.run,
    "reactions": lambda on, events, _: reactions.run(on, events // 20, events * 5 // 2),
    "live-rows": lambda on, events, _: live_rows.run(on, events // 200, events / 10_000),
    "sync": lambda on, events, rounds: sync.run(on, events // 10, rounds),
    "groups": lambda on, events, _: groups.run(on, events * 5 // 2),
    "archive": lambda on, events, _: archive.run(on, events),
    "tuning": lambda on, events, rounds: tuning.run(on, events // 2, rounds),
    "appends": lambda on, events, rounds: appends.run(on, events // 2, rounds),
    "cache": lambda on, events, rounds: cache.run(on, events * 5 // 2, events // 2, rounds),
    "fleet": lambda on, events, _: fleet.run(on, max(2, events / 80_000)),
    "scale": lambda on, events, rounds: scale.run(on, events * 25 // 2, events // 2, rounds),
    "soak": lambda on, events, _: soak.run(on, events / 20_000),
}


@click.command(context_settings={"show_default": True})
@click.argument("parts", nargs=-1, required=True, type=click.Choice(list(PARTS)))
@click.option("--events", type=click.IntRange(20_000), default=400_000, help="Every size and duration follows this.")
@click.option("--rounds", type=click.IntRange(1), default=3)
def main(parts: tuple[str, ...], events: int, rounds: int) -> None:
    """Run benchmarks on temporary servers. Figures are medians with their range; every run checks its tables."""
    with ground() as on:
        version = (on.postgres.data / "PG_VERSION").read_text().strip()
        print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, PostgreSQL {version}")
        for part in parts:
            PARTS[part](on, events, rounds)


if __name__ == "__main__":
    main()
