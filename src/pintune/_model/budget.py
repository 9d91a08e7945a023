"""One memory budget, and its shares."""

import math
from dataclasses import dataclass

DEFAULT_BYTES = 2 * 2**30
LEAST_BYTES = 2**20


@dataclass(frozen=True)
class Budget:
    """Bytes of working memory, beyond the model, its snapshots and the pins themselves."""

    total: int = DEFAULT_BYTES

    def __post_init__(self) -> None:
        if not LEAST_BYTES <= self.total < math.inf:
            raise ValueError(f"memory is in bytes and must be {LEAST_BYTES} or more: {self.total}")

    @property
    def cache(self) -> int:
        """For cached outputs of the frozen prefix."""
        return int(self.total * 3 / 8)

    @property
    def jacobian(self) -> int:
        """For factors of the Jacobian, and the graph that they are read from."""
        return int(self.total / 4)

    @property
    def rows(self) -> int:
        """The most rows in one step: the Gram matrix, a part and its factor, all in float64."""
        return math.isqrt(int(self.total * 3 / 8 / 24))
