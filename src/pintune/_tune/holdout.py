"""What a change did to inputs that have no pin, and how much of that a user allows."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pintune._checks import require_between
from pintune._tune.changes import share_of

if TYPE_CHECKING:
    from pintune._pins.base import PinRef

Z = 1.96  # Intervals are of 95%.
SIGNIFICANT = 0.05
USUAL_MAX_RISE = 5.0  # Of perplexity, in percent, where no budget is given.
SURE = 0.9  # The threshold of `unsure`, unless a confidence was asked for.


def wilson(count: int, size: int) -> tuple[float, float]:
    """Wilson's interval for the share behind ``count`` of ``size``."""
    spread = Z * math.sqrt(count * (size - count) / size + Z**2 / 4)
    middle = count + Z**2 / 2
    return max(0.0, (middle - spread) / (size + Z**2)), min(1.0, (middle + spread) / (size + Z**2))


def paired_interval(better: int, worse: int, size: float) -> tuple[float, float]:
    """For the change of a share, by Bonett and Price's method."""
    up, down = (better + 1) / (size + 2), (worse + 1) / (size + 2)
    spread = Z * math.sqrt((up + down - (up - down) ** 2) / (size + 2))
    return max(-1.0, up - down - spread), min(1.0, up - down + spread)


def beyond_chance(worse: int, better: int) -> bool:
    """A one-sided sign test at 5%."""
    flips = worse + better
    logs = (
        math.lgamma(flips + 1) - math.lgamma(k + 1) - math.lgamma(flips - k + 1)
        for k in range(better + 1)
    )
    return sum(math.exp(log - flips * math.log(2)) for log in logs) < SIGNIFICANT


@dataclass(frozen=True)
class Limits:
    """The user's budget on harm."""

    max_flips: int | str | None = None
    max_drop: float | None = None
    max_perplexity_rise: float | None = None
    max_changed: float | str | None = None

    def __post_init__(self) -> None:
        if self.max_flips is not None:
            allowed_flips(self.max_flips, 0)
        require_between("max_drop", self.max_drop, 0, 100, "points")
        require_between("max_perplexity_rise", self.max_perplexity_rise, 0, unit="percent")
        share_of(self.max_changed)

    @property
    def changed(self) -> float | None:
        return share_of(self.max_changed)

    @property
    def on_holdout(self) -> bool:
        return self.max_flips is not None or self.max_drop is not None


@dataclass(frozen=True)
class Holdout:
    """Samples that the solver never saw. This is a measurement, and promises nothing.

    Attributes:
        before: The share that held before, which for labels is the accuracy. Likewise ``after``.
        negative: Those that were right before and are wrong now. ``negative_flips`` counts them.
        positive: Those that went the other way. ``positive_flips`` counts them.
        unsure: Those that fell below the confidence that was asked for, or below 0.9.
    """

    size: int
    before: float
    after: float
    negative: list[PinRef] = field(repr=False)
    positive: list[PinRef] = field(repr=False)
    unsure: list[PinRef] = field(repr=False, default_factory=list)
    _held: list[bool] = field(repr=False, default_factory=list)  # Each, before.

    @property
    def negative_flips(self) -> int:
        return len(self.negative)

    @property
    def positive_flips(self) -> int:
        return len(self.positive)

    @property
    def flip_interval(self) -> tuple[float, float]:
        """For the share of all such samples that went from right to wrong."""
        return wilson(self.negative_flips, self.size)

    @property
    def change_interval(self) -> tuple[float, float]:
        """For ``after − before``."""
        return paired_interval(self.positive_flips, self.negative_flips, self.size)

    @property
    def dropped(self) -> bool:
        """Whether more got worse than chance explains."""
        return beyond_chance(self.negative_flips, self.positive_flips)

    def __str__(self) -> str:
        low, high = (100 * end for end in self.change_interval)
        return (
            f"{self.before:.2%} -> {self.after:.2%} of {self.size:,} "
            f"({low:+.1f} to {high:+.1f} points); {self.negative_flips:,} went from right to "
            f"wrong, {self.positive_flips:,} from wrong to right"
        )

    def excess(self, limits: Limits) -> str | None:
        """In words, how this is over the budget."""
        max_flips, max_drop = limits.max_flips, limits.max_drop
        flips, lost = self.negative_flips, self.negative_flips - self.positive_flips
        if max_flips is not None and flips > (most := allowed_flips(max_flips, self.size)):
            return (
                f"{flips:,} of {self.size:,} held-out samples went from right to wrong, "
                f"and the budget is {most:,}" + f" ({max_flips})" * isinstance(max_flips, str)
            )
        if max_drop is not None and 100 * lost > max_drop * self.size + 1e-9:
            return (
                f"the held-out score fell by {100 * lost / self.size:.2f} points, from "
                f"{self.before:.2%} to {self.after:.2%}, and the budget is {max_drop:g}"
            )
        return None

    def objection(self, limits: Limits) -> str | None:
        """Like ``excess``. With no budget, a drop that chance can't explain is too much."""
        if not limits.on_holdout and self.dropped:
            return f"the held-out set got worse by more than chance explains: {self}"
        return self.excess(limits)


@dataclass(frozen=True)
class Estimate:
    """Of the pins that were withheld at first, ``flips`` had lost their answers before mending.

    It stands for answers that have no pin, as far as their inputs are like the pins.
    """

    size: int
    flips: int

    @property
    def share(self) -> float:
        return self.flips / self.size

    @property
    def interval(self) -> tuple[float, float]:
        return wilson(self.flips, self.size)

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"{low:.1%} to {high:.1%} of answers like the pinned ones changed, going by "
            f"{self.flips:,} of {self.size:,} pins that were withheld at first"
        )


@dataclass(frozen=True)
class VariationScore:
    """Of ``size`` variations of the fixes that the solver never saw, ``right`` get their answer."""

    size: int
    right: int

    @property
    def interval(self) -> tuple[float, float]:
        return wilson(self.right, self.size)

    def __str__(self) -> str:
        return f"{self.right:,} of {self.size:,} unseen variations of the fixes are right"


@dataclass(frozen=True)
class ChangedAnswer:
    question: str
    before: str
    after: str


@dataclass(frozen=True)
class SideEffects:
    """Of a language model's edits, on questions that the solver never saw.

    Of ``near`` questions that differ from a fix's in one word or name, ``spilled`` get its answer.
    Of ``unrelated`` ones, which the model wrote itself, those in ``changed`` start their answer
    otherwise than before.
    """

    near: int
    spilled: int
    unrelated: int
    changed: tuple[ChangedAnswer, ...]

    def __str__(self) -> str:
        return (
            f"{self.spilled:,} of {self.near:,} questions that differ from a fix's in one word or "
            f"name get its answer, and {len(self.changed):,} of {self.unrelated:,} unrelated "
            "answers changed"
        )


@dataclass(frozen=True)
class Perplexity:
    """On ordinary text that the solver never saw."""

    before: float
    after: float

    @property
    def rise(self) -> float:
        """In percent."""
        return 100 * (self.after / self.before - 1)

    def __str__(self) -> str:
        return f"{self.before:.2f} -> {self.after:.2f} ({self.rise:+.1f}%)"

    def remaining(self) -> float:
        """By how many percent it may rise further, within the usual budget."""
        return (100 + USUAL_MAX_RISE) * self.before / self.after - 100

    def excess(self, max_rise: float | None) -> str | None:
        """In words, how this is over the budget, or over the usual one."""
        if self.rise <= (max_rise := USUAL_MAX_RISE if max_rise is None else max_rise):
            return None
        return f"perplexity on ordinary text went {self}, and the budget is {max_rise:g}%"


def allowed_flips(max_flips: float | str, size: int) -> int:
    """From a count, or from a share of ``size`` written as ``"1.5%"``."""
    if isinstance(max_flips, str) and max_flips.endswith("%"):
        try:
            if 0 <= (percent := float(max_flips[:-1])) <= 100:
                return math.floor(percent * size / 100 + 1e-9)
        except ValueError:
            pass
    elif isinstance(max_flips, numbers.Integral) and max_flips is not True and max_flips >= 0:
        return int(max_flips)
    raise ValueError(f"`max_flips=` is a whole number, or a share such as 1%; got {max_flips!r}")
