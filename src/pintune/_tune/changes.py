"""How many answers of a log changed, and what that says of all traffic like it."""

import math
import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame

RISK = 0.05  # That the true share is above a bound.


def upper_bound(count: int, size: int) -> float:
    """Clopper and Pearson's: the share at which ``count`` or fewer of ``size`` has that risk."""
    ways = [
        math.lgamma(size + 1) - math.lgamma(k + 1) - math.lgamma(size - k + 1)
        for k in range(count + 1 if count < size else 0)
    ]
    low, high = (count / size, 1.0) if ways else (1.0, 1.0)
    while high - low > 1e-12:
        share = (low + high) / 2
        yes, no = math.log(share), math.log1p(-share)
        chance = sum(math.exp(own + k * yes + (size - k) * no) for k, own in enumerate(ways))
        low, high = (share, high) if chance > RISK else (low, share)
    return high


def rows_needed(budget: float) -> int:
    """The fewest with which a bound can meet it, which is when none of them changes."""
    return 1 if budget >= 1 else math.ceil(math.log(RISK) / math.log1p(-budget))


def share_of(max_changed: float | str | None) -> float | None:
    """From ``0.01`` or ``"1%"``. A bare 1 might mean either, so it is refused."""
    if max_changed is None:
        return None
    if isinstance(max_changed, numbers.Real | str):
        text = str(max_changed).strip()
        with suppress(ValueError):
            share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
            if 0 < share < 1 or (share == 1 and text.endswith("%")):
                return share
    raise ValueError(
        f"`max_changed=` is a share above zero, such as 1% or 0.01; got {max_changed!r}"
    )


def percent(share: float) -> str:
    """Rounded up, as a bound must be."""
    digits = 1 if share >= 0.01 or not share else 1 - math.floor(math.log10(100 * share))
    return f"{math.ceil(100 * share * 10**digits - 1e-9) / 10**digits:.{digits}f}%"


@dataclass(frozen=True)
class Change:
    """One row of a log with a new answer."""

    row: int
    before: Any
    after: Any


@dataclass(frozen=True)
class Traffic:
    """What a change did to a log. Rows that are pinned don't count.

    Attributes:
        rows: How many were compared. They are a random sample of a long log.
        changed: How many of them got another answer.
        bound: With 95% confidence, no greater share of such traffic gets another answer.
        unseen: How many of the rows had no part in the fix. The bound rests on those.
        served: The same figures, by runtime.
        since_first: The same figures, against the ``baseline``.
        reach: The one that was chosen to meet ``max_changed``.
    """

    rows: int
    changed: int
    bound: float
    unseen: int
    changes: Sequence[Change] = field(repr=False, default=())
    served: Mapping[str, "Traffic"] = field(default_factory=dict)
    since_first: "Traffic | None" = None
    reach: float | None = None

    @property
    def places(self) -> dict[str, "Traffic"]:
        """Each runtime, by the words that name it in a sentence."""
        return {"": self} | {f" in {name}": own for name, own in self.served.items()}

    @property
    def moves(self) -> list[tuple[Any, Any, int]]:
        """Pairs of an answer before and after, with their numbers of rows. The largest is first."""
        pairs = Counter((_hashable(own.before), _hashable(own.after)) for own in self.changes)
        return [(*pair, count) for pair, count in pairs.most_common()]

    def excess(self, budget: float | None) -> str | None:
        """In words, how this is over the budget."""
        for place, own in self.places.items():
            if budget is not None and own.bound > budget:
                return f"{own.words(place)}, and the budget is {100 * budget:g}%"
        return None

    def words(self, place: str = "") -> str:
        return (
            f"{self.changed:,} of {self.rows:,} answers to the traffic changed{place}, which with "
            f"95% confidence is at most {percent(self.bound)} of such inputs"
        )

    def to_pandas(self) -> "DataFrame":
        """The changed rows: each one's ``row`` in the log, and its ``before`` and ``after``."""
        import pandas

        return pandas.DataFrame(map(vars, self.changes), columns=["row", "before", "after"])


def _hashable(answer: Any) -> Any:
    return tuple(map(_hashable, answer)) if isinstance(answer, list) else answer
