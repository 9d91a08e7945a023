"""One Gauss-Newton step: proposed from the Jacobian, judged and corrected on the real model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pintune._jacobian.linearise import Lineariser
from pintune._model.rows import Rows
from pintune._model.state import read, write
from pintune._pins.board import Board, Reading
from pintune._solver.dual import Dual

# Dampings are relative to a Gram matrix with unit diagonal.
FIRST_DAMPING = 1e-4
LEAST_DAMPING = {torch.float32: 1e-5, torch.float64: 1e-13}
MOST_DAMPING = 1e6
CORRECTIONS = 4


@dataclass(frozen=True, eq=False)
class Trial:
    """Weights that were tried, and what the real model made of them."""

    point: list[Tensor]
    reading: Reading
    weights: Tensor  # λ, by row
    merit: float  # The sum of squared shortfalls of the rows.
    promised: float  # The merit by the linear model.
    error: Tensor  # Real values less predicted ones.
    wild: bool  # The linear model said nothing about where this landed.


class Step:
    """The rows of a reading, linearised at the present weights.

    Rows are scaled to a unit diagonal of ``K``, so that one damping suits them all.
    """

    def __init__(
        self, board: Board, linearise: Lineariser, reading: Reading, rows: Rows, aim: Tensor
    ) -> None:
        self._board, self._linearise = board, linearise
        self._parameters = linearise.tape.parameters
        self._start = read(self._parameters)
        self.reading, self.rows, self._aim = reading, rows, aim
        self.jacobian = linearise(rows.on(reading.pins[rows.sample]))
        gram = self.jacobian.gram()
        self.finite = bool(gram.sum().isfinite())
        self.dead = gram.diagonal().cpu() == 0
        diagonal = gram.diagonal().double().cpu()
        typical = diagonal[~self.dead].median() if not self.dead.all() else 1.0
        self._scale = diagonal.clamp(min=typical).rsqrt()
        self._values = reading.values(rows)
        self._low, self._high = rows.low + aim, torch.maximum(rows.high - aim, rows.low + aim)
        self.merit = self._merit(self._values)
        self.least_damping = LEAST_DAMPING[gram.dtype]
        # Apple's GPUs have no float64.
        self._device = gram.device if gram.device.type != "mps" else torch.device("cpu")
        scale = self._scale.to(self._device)
        gram = gram.to(self._device).double().mul_(scale).mul_(scale[:, None])
        near = rows.slack(self._values) < 1.05 * aim
        side = torch.where(self._values - rows.low < rows.high - self._values, 1, -1)
        self._dual = Dual(gram, (side * near).to(self._device))

    def take(self, damping: float, floor: Tensor) -> tuple[Trial | None, float]:
        """Move to the first trial that the real model confirms. Also gives the next damping."""
        damping = max(damping, self.least_damping)
        growth = 4.0
        while self.finite and damping < MOST_DAMPING:
            trial = self.corrected(damping, floor)
            promise = self.merit - trial.promised
            if promise <= 1e-6 * self.merit:
                break
            gain = (self.merit - trial.merit) / promise
            if gain > 0.05 and not trial.wild:
                write(self._parameters, trial.point)
                return trial, damping * (0.1 if gain > 0.9 else 0.4 if gain > 0.5 else 2)
            damping, growth = damping * growth, growth * 2
        self.undo()
        return None, damping

    def corrected(
        self, damping: float, floor: Tensor, drift: Sequence[Tensor] | None = None
    ) -> Trial:
        """A trial, solved again with its own nonlinear error for as long as that helps much.

        A correction costs a forward pass and no Jacobian. ``drift`` is a step to take as well.
        """
        offset = torch.zeros_like(self._values)
        if drift is not None:
            offset = self.jacobian.apply(drift).double().cpu()
        best = self._try(damping, offset, drift)
        promised = best.promised
        for _ in range(CORRECTIONS):
            done = bool((best.reading.slack >= floor).all())
            if done or best.wild or best.merit < 1.5 * promised:
                break
            offset = offset + best.error
            trial = self._try(damping, offset, drift)
            if trial.wild or trial.merit >= best.merit:
                break
            best, slowing = trial, trial.merit > best.merit / 2
            if slowing:
                break
        return Trial(**vars(best) | {"promised": promised})

    def undo(self) -> None:
        write(self._parameters, self._start)

    def blame(self) -> tuple[Tensor, bool]:
        """How much each row is at fault, and whether even the linearised rows contradict."""
        if not self.finite:
            return self._shortfall(self._values), False
        weights, predicted = self._solve(100 * self.least_damping, torch.zeros_like(self._values))
        if self._merit(predicted) > self.merit / 4:
            return weights.abs(), True
        return self._shortfall(self._values), False

    def _solve(self, damping: float, offset: Tensor) -> tuple[Tensor, Tensor]:
        values = self._values + offset
        low, high = (self._low - values) * self._scale, (self._high - values) * self._scale
        # A band that is narrow beside the distance to go acts as an equality. Saying so saves the
        # search for the side on which each such row ends.
        narrow = high - low < 0.02 * torch.maximum(low, -high).max()
        middle = (low + high) / 2
        low, high = middle.where(narrow, low), middle.where(narrow, high)
        weights = self._dual.solve(low.to(self._device), high.to(self._device), damping)
        return weights.cpu(), values + (self._dual.gram @ weights).cpu() / self._scale

    def _try(self, damping: float, offset: Tensor, drift: Sequence[Tensor] | None) -> Trial:
        weights, predicted = self._solve(damping, offset)
        steps = self.jacobian.apply_transpose(weights * self._scale)
        if drift is not None:
            steps = [step + extra for step, extra in zip(steps, drift, strict=True)]
        point = [
            (start + self._linearise.metric.step(i, step)).to(start.dtype)
            for i, (start, step) in enumerate(zip(self._start, steps, strict=True))
        ]
        write(self._parameters, point)
        reading = self._board.read(self.reading.pins)
        values = reading.values(self.rows)
        error = values - predicted
        tolerated = 2 * max((predicted - self._values).abs().max(), offset.abs().max())
        sound = reading.slack.isfinite().all() and error.abs().max() <= tolerated + self._aim.max()
        merit = self._merit(values) if sound else torch.inf
        return Trial(point, reading, weights, merit, self._merit(predicted), error, not sound)

    def _shortfall(self, values: Tensor) -> Tensor:
        return (values - values.clamp(self._low, self._high)).abs()

    def _merit(self, values: Tensor) -> float:
        return float((self._shortfall(values) * self._scale).square().sum())
