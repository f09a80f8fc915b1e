"""`python -m benchmarks.release [ROW...]`."""

import os
import platform
import tempfile
from pathlib import Path
from time import perf_counter

import click

from benchmarks.release.long_journal import LongJournal
from benchmarks.release.results import Results, report
from benchmarks.release.short_rows import BUSY_RATE, CPU_RATE, ShortRows, Sizes
from benchmarks.release.sides import Side

ROWS = {
    "single": "write one event over HTTP and read it back, ten a second",
    "busy": f"the same as single, beside {BUSY_RATE} requests of ten events a second",
    "cpu": f"the whole stack, at {CPU_RATE} requests of ten events a second",
    "deep": "from a file to the tables, 200 users",
    "wide": "from a file to the tables, 10,000 users",
    "projectors": "from a file to the tables, with 12 projectors",
    "long": "from a file to the tables, on a short journal and on a long one",
    "rebuild": "the same as single, beside a load, while a rebuild repairs every user; the CPU includes the rebuild's",
    "idle": "the whole stack, with no traffic",
}
_SECONDS = click.FloatRange(0, min_open=True)


@click.command(context_settings={"show_default": True})
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--against", metavar="COMMIT", default="577a331", help="The other side.")
@click.option("--only", type=click.Choice(["this", "other"]), help="Measure one side.")
@click.option("--rounds", type=click.IntRange(1), default=5)
@click.option("--events", type=click.IntRange(1000), default=100_000, help="In each file that is timed.")
@click.option("--seconds", type=_SECONDS, default=5, help="Of single, busy and cpu, in each round.")
@click.option("--rebuild-rate", type=click.FloatRange(0), default=BUSY_RATE, help="Requests a second in rebuild.")
@click.option("--idle-seconds", type=_SECONDS, default=60, help="The default covers beat's periods up to a minute.")
@click.option("--idle-rounds", type=click.IntRange(1), default=1, help="How many of the rounds measure idle.")
@click.option("--stored", type=click.IntRange(10_000), default=5_000_000, help="In the long journal.")
def main(rows: tuple[str, ...], against: str, only: str | None, rounds: int, stored: int, **options: float) -> None:
    """Measure this checkout against a commit, by default in every row but `long`.

    Figures are medians with their range. The ratio is this checkout's median over the commit's.
    """
    sizes, began = Sizes(**options), perf_counter()
    chosen = {row: title for row, title in ROWS.items() if row in rows or (not rows and row != "long")}
    sides = [*([] if only == "other" else [Side.this()]), *([] if only == "this" else [Side.of_commit(against)])]
    results = {side.name: Results() for side in sides}
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}; {rounds} rounds; {sizes}")
    with tempfile.TemporaryDirectory(prefix="projections-bench-") as folder:
        parts: list[ShortRows | LongJournal] = []
        if short := chosen.keys() - {"long"}:
            parts.append(ShortRows(short, sizes, Path(folder)))
        if "long" in chosen:
            parts.append(LongJournal(sides, stored, sizes.events, Path(folder)))
        try:
            for number in range(rounds):
                for side in sides[:: -1 if number % 2 else 1]:  # Neither side always goes first.
                    click.echo(f"{perf_counter() - began:4.0f} s: round {number + 1}, {side.name}", err=True)
                    for part in parts:
                        part.run(side, results[side.name], number)
        finally:  # A failure or Ctrl-C in a late round keeps the figures so far.
            report(chosen, results)


if __name__ == "__main__":
    main()
