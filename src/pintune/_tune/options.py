"""The options of ``tune``, ``protect`` and ``fix``. The first two document them."""

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pintune._files import FilePath
from pintune._model.budget import DEFAULT_BYTES, Budget
from pintune._model.calling import Forward
from pintune._pins.base import Pins, as_sets
from pintune._pins.confidence import require_probability
from pintune._runtimes.served import Served
from pintune._tune.holdout import allowed_flips
from pintune._tune.link import Link
from pintune._tune.variations import Variations

METRICS = ("whitened", "euclidean")


@dataclass(frozen=True)
class Options:
    params: str | Iterable[str] | None = None
    forward: Forward | None = None
    holdout: Pins = None
    max_flips: int | str | None = None
    max_drop: float | None = None
    max_perplexity_rise: float | None = None
    confidence: float | None = None
    replace: bool = False
    progress: bool | None = None
    memory: int = DEFAULT_BYTES
    distributed: bool | Link = False  # Or the link of a longer call, of which this is a part.
    runtimes: Sequence[Served] = ()  # Where the pins must hold, beside each set's own.
    # The solver's:
    metric: str = "whitened"
    reference: Any = None
    headroom: float | None = None
    reach: float | None = None
    variations: Variations | None = None
    shrink: bool = False
    perplexity: bool = True  # Measure it, if the model has any.
    confirm: bool = True  # If not, the caller runs every pin on the whole model.
    promising: bool = True  # If not, the pins have all their promises, as in a repair.
    # The guard's:
    rehearse: int | None = None
    resume: FilePath | None = None
    # Those of `fix --train`. What is left out suits the model.
    epochs: int | None = None
    learning_rate: float | None = None
    trained: Sequence[str] = ()  # Patterns, as in `params`. By default, all that is trainable.

    def __post_init__(self) -> None:
        Budget(self.memory)
        as_sets(self.holdout, "holdout")
        if self.metric not in METRICS:
            raise ValueError(f"metric must be one of {METRICS}, not {self.metric!r}")
        if self.headroom is not None and not 0 <= self.headroom < math.inf:
            raise ValueError(f"headroom must be zero or a positive number, not {self.headroom}")
        if self.confidence is not None:
            require_probability(self.confidence)
        if self.reach is not None and not 0 <= self.reach <= 1:
            raise ValueError(f"reach must be from 0 to 1, not {self.reach}")
        if self.max_flips is not None:
            allowed_flips(self.max_flips, 0)
        if self.max_drop is not None and not 0 <= self.max_drop <= 100:
            raise ValueError(f"max_drop is in points, from 0 to 100; got {self.max_drop}")
        if (rise := self.max_perplexity_rise) is not None and not (
            isinstance(rise, numbers.Real) and rise >= 0
        ):
            raise ValueError(f"max_perplexity_rise is in percent, 0 or more; got {rise!r}")
        count: Any = self.rehearse
        whole = isinstance(count, numbers.Integral) and count is not True
        if count is not None and not (whole and count >= 0):
            raise ValueError(f"rehearse is a number of pins per step, 0 or more; got {count!r}")
