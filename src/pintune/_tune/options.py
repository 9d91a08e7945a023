"""What ``tune``, ``protect`` and ``fix`` share, whichever method changes the weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pintune._checks import require_probability
from pintune._model.budget import DEFAULT_BYTES, Budget
from pintune._model.calling import Forward
from pintune._model.precision import Storage, in_own_dtype
from pintune._pins.base import Pins, as_sets
from pintune._runtimes.served import Served
from pintune._tune.holdout import Limits
from pintune._tune.link import Link


@dataclass(frozen=True)
class Options:
    params: str | Iterable[str] | None = None
    forward: Forward | None = None
    holdout: Pins = None
    limits: Limits = field(default_factory=Limits)
    confidence: float | None = None
    replace: bool = False
    progress: bool | None = None
    memory: int = DEFAULT_BYTES
    distributed: bool | Link = False  # Or the link of a longer call, of which this is a part.
    runtimes: Sequence[Served] = ()  # Where the pins must hold, beside each set's own.
    storage: Storage = in_own_dtype  # Which weights can be saved.
    reviewed: int = 0  # So many of the last sets to learn need only their answers.
    repairing: bool = False  # A longer call has made the promises, and will do the measuring.

    def __post_init__(self) -> None:
        Budget(self.memory)
        as_sets(self.holdout, "holdout")
        require_probability("confidence", self.confidence)
