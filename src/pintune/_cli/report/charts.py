"""The geometry of the report's bar charts. Heights are percentages of the tallest bar."""

from collections.abc import Sequence
from dataclasses import dataclass

_BINS = 30


@dataclass(frozen=True)
class Bar:
    height: float
    caption: str


def histogram(margins: Sequence[float]) -> list[Bar]:
    """From zero to the largest of ``margins``, which are positive."""
    width, counts = max(margins) / _BINS, [0] * _BINS
    for margin in margins:
        counts[min(int(margin / width), _BINS - 1)] += 1
    return [
        Bar(100 * count / max(counts), f"{i * width:.3g} to {(i + 1) * width:.3g}: {count:,}")
        for i, count in enumerate(counts)
    ]


def convergence(start: int, after_steps: Sequence[int]) -> list[Bar]:
    """The number of broken pins at the start, and after each step."""
    counts = {"start": start} | {f"step {i}": count for i, count in enumerate(after_steps, 1)}
    tallest = max(counts.values()) or 1
    return [Bar(100 * count / tallest, f"{when}: {count:,}") for when, count in counts.items()]
