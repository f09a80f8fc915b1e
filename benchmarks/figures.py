"""Timing, and printing what was measured."""

from collections.abc import Callable, Sequence
from statistics import median, quantiles
from time import perf_counter


def timed(action: Callable[[], object]) -> float:
    started = perf_counter()
    action()
    return perf_counter() - started


def spread(values: Sequence[float], unit: str, digits: int = 0) -> str:
    """The median, and the range."""
    middle, low, high = (f"{value:,.{digits}f}" for value in (median(values), min(values), max(values)))
    return f"{middle} {unit}" + (f" ({low} to {high})" if len(values) > 1 else "")


def percentiles(seconds: Sequence[float]) -> str:
    cuts = quantiles(seconds, n=100)
    return f"p50 {cuts[49] * 1000:,.0f} ms, p99 {cuts[98] * 1000:,.0f} ms, of {len(seconds):,}"


def heading(text: str) -> None:
    print(f"\n{text}", flush=True)


def line(label: str, text: str) -> None:
    print(f"  {label:<48} {text}", flush=True)
