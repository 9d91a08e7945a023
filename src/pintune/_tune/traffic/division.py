"""Which rows of a log are run, which guide the fix, and which give the bound."""

import math
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass

from pintune._tune.changes import Change, Traffic, rows_needed, upper_bound

USUAL_ROWS, WRITTEN_ROWS = 2000, 300  # For a bound, and where a model writes each answer.
EXPECTED = 30  # Changed rows at the budget. Then a share of two thirds of it passes.
FEWEST_GUIDES, MOST_GUIDES = 50, 1000


def sample_size(budget: float | None, *, writes: bool) -> int:
    """For the bound. Any guides come on top."""
    usual = WRITTEN_ROWS if writes else USUAL_ROWS
    return max(usual, math.ceil(EXPECTED / (budget or 1)))


@dataclass(frozen=True)
class Division:
    """Positions in a random sample of the log."""

    rows: Sequence[int]  # All that aren't pinned.
    guides: Sequence[int]
    unseen: Set[int]
    taught: int
    """Inputs that would have been unseen, had they not been picked to be learnt.

    They were picked for being wrong or changed, so the rows that are left look calmer than fresh
    ones. Each counts as one changed row, which is the worst that it may stand for.
    """

    @classmethod
    def of(
        cls,
        keys: Sequence[Hashable],
        budget: float | None,
        *,
        taught: Set[Hashable] = frozenset(),
        pinned: Set[Hashable] = frozenset(),
        seen: Set[Hashable] = frozenset(),
        guides: int = 0,
    ) -> "Division":
        """``keys`` are equal for equal inputs, and in a random order. Earlier guides are ``seen``.

        The cut is by position, so that repeats have their real weight in the bound. A row before
        it guides only if it has no copy after it, and no more than ``guides`` do.
        """
        rows = [i for i, key in enumerate(keys) if key not in taught and key not in pinned]
        needed, fresh = rows_needed(budget or 1), [i for i in rows if keys[i] not in seen]
        if not rows:
            raise ValueError("every row of the traffic is pinned, so it shows nothing of others")
        if budget and len(fresh) < needed:
            others = " that neither are pinned nor guided a fix" * (len(fresh) < len(keys))
            raise ValueError(
                f"to show that at most {100 * budget:g}% of answers change takes at least "
                f"{needed:,} rows, and there are {len(fresh):,}{others}. Give more, or raise "
                "`max_changed=`"
            )
        cut = min(guides, len(keys) // 2, fresh[-needed] if fresh else 0)
        later = {*keys[cut:]}
        guiding = [*{keys[i]: i for i in rows if keys[i] not in later}.values()]
        if len(guiding) < FEWEST_GUIDES:
            cut, guiding = 0, []
        return cls(rows, guiding, {i for i in fresh if i >= cut}, len({*keys[cut:]} & {*taught}))

    def counted(self, changes: Sequence[Change]) -> Traffic:
        """Their rows are positions too. The bound never claims less than all the rows show."""
        unseen = sum(own.row in self.unseen for own in changes)
        bound = max(
            upper_bound(unseen + self.taught, len(self.unseen) + self.taught),
            upper_bound(len(changes), len(self.rows)),
        )
        return Traffic(len(self.rows), len(changes), bound, len(self.unseen), changes)
