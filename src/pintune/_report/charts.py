"""The geometry of the report's bar charts. Heights are percentages of the tallest bar."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

_BINS, _TENTHS = 30, 10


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


def confidences(before: Sequence[float], after: Sequence[float]) -> list[list[Bar]]:
    """Two histograms of probabilities, on one scale."""
    both = [Counter(min(int(p * _TENTHS), _TENTHS - 1) for p in own) for own in (before, after)]
    tallest = max(max(counts.values()) for counts in both)
    return [
        [
            Bar(100 * counts[i] / tallest, f"{10 * i}% to {10 * i + 10}%: {counts[i]:,}")
            for i in range(_TENTHS)
        ]
        for counts in both
    ]


def convergence(start: int, after_steps: Sequence[int]) -> list[Bar]:
    """The number of broken pins at the start, and after each step."""
    counts = {"start": start} | {f"step {i}": count for i, count in enumerate(after_steps, 1)}
    tallest = max(counts.values()) or 1
    return [Bar(100 * count / tallest, f"{when}: {count:,}") for when, count in counts.items()]
