"""How much slack the solver must leave for a runtime that computes with other numbers."""

import torch
from torch import Tensor

from pintune._solver.working import WorkingSet

TIGHT = 0.25  # The share of the pins that shows how much gaps vary. Sure pins vary less.
JITTERS = 1.0  # Of room beyond a pin's gap. It grows by as much with each round that falls short.


class Allowance:
    """A pin's *gap* is the slack that the solver sees less that in the runtime.

    Part of it comes from the frozen layers, and stays. The rest is drawn anew whenever the tuned
    weights round otherwise. Every pin gets room for both, or mending some would break others.
    """

    def __init__(self, working: WorkingSet, pins: Tensor, leeway: float) -> None:
        """``pins`` stand for those in the runtime: their twins, if they have any."""
        self._working, self._pins, self._leeway = working, pins, leeway
        self._gap: Tensor | None = None
        self._rounds = 0
        if leeway:  # The first gap will be as wide again.
            least = torch.full_like(pins, 2 * leeway, dtype=torch.float64)
            self._require(least, least / 4)

    def make(self, real: Tensor) -> None:
        working, pins = self._working, self._pins
        seen = working.slack[pins]
        gap = (seen - real).nan_to_num(0, 0, 0)
        change = gap if self._gap is None else gap - self._gap
        self._gap, self._rounds = gap, self._rounds + 1
        tight = seen.minimum(real).argsort()[: max(8, int(TIGHT * len(pins)))]
        jitter = float(change[tight].abs().quantile(0.5))
        least = gap + self._leeway + JITTERS * self._rounds * jitter
        # A tie in the runtime is a gap that no jitter covers.
        least = least + working.goals.usual[pins] * (real <= 0)
        self._require(least, torch.full_like(least, jitter))

    def _require(self, least: Tensor, spare: Tensor) -> None:
        working, pins = self._working, self._pins
        working.goals.require(pins, least, spare)
        working.admit(pins[working.short(pins)], len(pins))
