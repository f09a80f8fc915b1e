"""How long the commands take to start."""

import os
import subprocess
from time import perf_counter, sleep

from benchmarks.figures import heading, line, spread, timed
from benchmarks.ground import Ground
from workers.local.stack.stack import PROJECTIONS


def run(ground: Ground, rounds: int) -> None:
    heading("commands")
    asking = [
        timed(lambda: subprocess.run([*PROJECTIONS, "--help"], check=True, capture_output=True)) for _ in range(9)
    ]
    line("projections --help", spread(asking, "s", 2))
    line("projections up, on an empty folder", spread([_up(ground, f"up-{n}") for n in range(rounds)], "s", 1))
    line("projections up, again", spread([_up(ground, f"up-{n}") for n in range(rounds)], "s", 1))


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
