"""What a round measured: as the ledger records it, and in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from pintune._formats.cells import counted
from pintune._formats.samples import Pin
from pintune._runtimes.names import NAMED, not_promised
from pintune._tune.holdout import SURE, Holdout

_TITLES = {"torch": "PyTorch"} | {name: f"{own.title} ({name})" for name, own in NAMED.items()}


def scores(held: Holdout, confidence: float | None, *, probabilistic: bool) -> dict[str, Any]:
    keys = ["before", "after", "negative_flips", "positive_flips"]
    keys += ["flip_interval", "change_interval", "dropped"]
    record = {"rows": held.size} | {key: getattr(held, key) for key in keys}
    unsure = {"unsure": len(held.unsure), "threshold": confidence or SURE}
    return record | unsure if probabilistic else record


def holding(pins: int) -> str:
    return {0: "Nothing is pinned", 1: "The one pin holds"}.get(pins, f"All {pins:,} pins hold")


def held_out(record: Mapping[str, Any], noun: str = "held-out row") -> str:
    """Folders of older versions have no intervals."""
    rows = f"of {counted(record['rows'], noun)}"
    if "before" not in record:
        error = (
            f", mean absolute error {record['mean_error']:.4g}" if "mean_error" in record else ""
        )
        return f"{record['after']:.1%} right {rows}{error}"
    change = f" ({points(record['change_interval'])})" if "change_interval" in record else ""
    return (
        f"{record['before']:.1%} -> {record['after']:.1%} right {rows}{change}: "
        f"{record['negative_flips']:,} went from right to wrong, "
        f"{record['positive_flips']:,} from wrong to right"
    )


def measured(measures: Mapping[str, Mapping[str, float]], titles: Mapping[str, str]) -> list[str]:
    changes = ((titles[name], own["before"], own["after"]) for name, own in measures.items())
    # Names such as nDCG keep their case.
    return [
        f"{t[0].upper() if t[:4].islower() else t[0]}{t[1:]}: {a:.2f} -> {b:.2f}."
        for t, a, b in changes
    ]


def promises(pins: Sequence[Pin]) -> str:
    """A clause on those of ``pins`` that have a confidence, if any has."""
    if not (levels := [pin.confidence for pin in pins if pin.confidence]):
        return ""
    some = "" if len(levels) == len(pins) else f" {len(levels):,} of them"
    return f",{some} with a promised confidence of at least {level(min(levels))}"


def places(runtimes: Sequence[str], calls: Sequence[str]) -> list[str]:
    """Sentences on where the pins were checked, and on what that leaves open."""
    titles = [_TITLES.get(name, name) for name in runtimes]
    checked = f"Checked in {' and '.join(filter(None, [', '.join(titles[:-1]), titles[-1]]))}."
    others = not_promised(runtimes) or ["another runtime, device or batch size"]
    called = [f"Checked for {call}." for call in calls]
    return [checked, *called, f"Not promised: {'; '.join(others)}."]


def points(interval: tuple[float, float]) -> str:
    return f"{100 * interval[0]:+.1f} to {100 * interval[1]:+.1f} points"


def shares(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}"


def level(confidence: float) -> str:
    """A threshold, with all its digits."""
    return f"{100 * confidence:.10g}%"


def chance(probability: float, threshold: float = 0.0) -> str:
    """With enough digits to show on which side of ``threshold`` it is, and never a false 100%."""
    for digits in range(1, 7):
        shown = min(round(100 * probability, digits), 100 - 10**-digits)
        if (shown >= 100 * threshold - 1e-9) == (probability >= threshold):
            break
    return f"{shown:.{digits}f}%"
