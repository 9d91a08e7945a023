"""One memory budget, and its shares."""

import math
import numbers
from collections.abc import Callable
from typing import TypeVar

import torch

from pintune._errors import is_out_of_memory

DEFAULT_BYTES = 2 * 2**30
LEAST_BYTES = 2**20
# The largest activation of a batch. A CPU is quickest while that stays in its cache.
CPU_BATCH_BYTES = 8 * 2**20
DEVICE_BATCH_BYTES = 256 * 2**20
BYTES_PER_FREE_ROW = 2048  # Of a matrix-free solve: its preconditioner and its vectors.
BYTES_PER_PIN = 128  # Slack, goals and numbering.
SMALLEST_SHARE = 2**-20

T = TypeVar("T")


class Budget:
    """Bytes of working memory, beyond the model, its snapshots and the pins themselves."""

    def __init__(self, given: int = DEFAULT_BYTES) -> None:
        if not (isinstance(given, numbers.Real) and LEAST_BYTES <= float(given) < math.inf):
            raise ValueError(f"memory is in bytes and must be {LEAST_BYTES} or more: {given!r}")
        self._given: float = given
        self.share: float = 1.0  # Halved whenever the device runs out of memory.

    @property
    def total(self) -> float:
        return self._given * self.share

    def batch(self, device: torch.device) -> float:
        """For the largest activation of a batch."""
        best = CPU_BATCH_BYTES if device.type == "cpu" else DEVICE_BATCH_BYTES
        return min(best, self._given / 16) * self.share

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
        """The most rows of a Gram matrix: itself, a part and its factor, all in float64."""
        return math.isqrt(int(max(self.total, LEAST_BYTES) * 3 / 8 / 24))

    @property
    def most_rows(self) -> int:
        """The most rows in a step. Past ``rows``, they get a third of the Gram matrix's share."""
        return max(self.rows, int(self._given / 8 / BYTES_PER_FREE_ROW))

    def require_room(self, pins: int) -> None:
        if pins > (most := int(self._given / BYTES_PER_PIN)):
            raise ValueError(
                f"{pins:,} pins are more than the {most:,} that fit in memory. "
                "Raise `memory=`, or keep fewer, as select_pins can choose them"
            )

    def gives_way(self, error: RuntimeError) -> bool:
        """Halve the budget if ``error`` says that memory ran out, and there is any left to give."""
        if not is_out_of_memory(error) or self.share <= SMALLEST_SHARE:
            return False
        self.share /= 2
        return True

    def fitting(self, work: Callable[[], T]) -> T:
        """Do ``work`` again with half the budget, for as long as memory runs out."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not self.gives_way(error):
                    raise
