"""What each side measured in each round, and the table of it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import median, quantiles

from benchmarks.figures import heading, line, spread

_DIGITS = {"ms": 1, "%": 1, "times": 2, "requests/s": 1, "s": 1}


@dataclass
class Results:
    """One side's. A figure is named by its row, its label and its unit, and has a value for each round."""

    figures: dict[tuple[str, str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    _delays: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def add(self, row: str, label: str, unit: str, value: float) -> None:
        self.figures[row, label, unit].append(value)

    def add_delays(self, row: str, seconds: list[float]) -> None:
        """One round has too few for a good p99, so there is also one over all rounds."""
        self._delays[row] += seconds
        self.add(row, "p50", "ms", median(seconds) * 1000)
        self.add(row, "p99", "ms", _p99(seconds) * 1000)
        self.figures[row, "p99 of all rounds together", "ms"] = [_p99(self._delays[row]) * 1000]

    def add_cpu(self, row: str, label: str, unit: str, used: Counter[str], scale: float, *, by_process: bool) -> None:
        self.add(row, label, unit, used.total() * scale)
        for name, seconds in used.items() if by_process else ():
            self.add(row, f"  {name}", unit, seconds * scale)


def report(rows: dict[str, str], sides: dict[str, Results]) -> None:
    """Print each row under its title: the median and range of each side, and the ratio of the medians."""
    first = next(iter(sides.values()))
    for row, title in rows.items():
        heading(f"{row}: {title}")
        line("", _columns([*sides, *(["ratio"] if len(sides) > 1 else [])]))
        for name in [name for name in first.figures if name[0] == row]:
            _, label, unit = name
            values = [side.figures[name] for side in sides.values()]
            if all(values) and any(map(any, values)):
                line(label, _columns([*(spread(one, unit, _DIGITS.get(unit, 0)) for one in values), _ratio(values)]))


def _ratio(values: list[list[float]]) -> str:
    this, *other = map(median, values)
    if not (this and other and other[0]):
        return ""
    return f"{this / other[0]:.2f}" + (f" = 1/{other[0] / this:.2f}" if this < 0.9 * other[0] else "")


def _columns(texts: list[str]) -> str:
    return "".join(f"{text:<38}" for text in texts).rstrip()


def _p99(values: list[float]) -> float:
    return quantiles(values, n=100, method="inclusive")[98] if len(values) > 1 else values[0]
