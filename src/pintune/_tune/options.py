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
from pintune._runtimes.base import Runtime

METRICS = ("whitened", "euclidean")


@dataclass(frozen=True)
class Options:
    params: str | Iterable[str] | None = None
    forward: Forward | None = None
    holdout: Pins = None
    replace: bool = False
    progress: bool | None = None
    memory: int = DEFAULT_BYTES
    distributed: bool = False
    runtimes: Sequence[Runtime] = ()  # Where the pins must hold, beside each set's own.
    # The solver's:
    metric: str = "whitened"
    reference: Any = None
    headroom: float | None = None
    shrink: bool = False
    confirm: bool = True  # If not, the caller runs every pin on the whole model.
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
        count: Any = self.rehearse
        whole = isinstance(count, numbers.Integral) and count is not True
        if count is not None and not (whole and count >= 0):
            raise ValueError(f"rehearse is a number of pins per step, 0 or more; got {count!r}")
