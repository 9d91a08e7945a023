"""One Gauss-Newton step: proposed from the Jacobian, judged and corrected on the real model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pintune._jacobian.linearise import Jacobian, Lineariser
from pintune._jacobian.operator import GramOperator
from pintune._model.rows import Rows
from pintune._model.state import read, write
from pintune._pins.evaluation import Evaluation
from pintune._solver.dual import DirectDual, Dual, Solution
from pintune._solver.iterative import IterativeDual

# Dampings are relative to the mean diagonal entry of the Gram matrix.
FIRST_DAMPING = 1e-4
LEAST_DAMPING = {torch.float32: 1e-6, torch.float64: 1e-14}
MOST_DAMPING = 1e6
CORRECTIONS = 4
# A correction longer than this share of its step means that the step went too far.
LONGEST_CORRECTION = 0.35


@dataclass(frozen=True, eq=False)
class Trial:
    """Weights that were tried, and what the real model made of them."""

    point: list[Tensor]
    evaluation: Evaluation
    weights: Tensor  # λ, by row
    merit: float  # The sum of squared shortfalls of the rows; infinite for a wild step.
    promised: float  # The merit by the linear model.
    error: Tensor  # Real values less predicted ones.


class Step:
    """The rows of a reading, linearised at the present weights.

    A ``rough`` one is solved by conjugate gradients, even if its Gram matrix fits.
    """

    def __init__(
        self,
        measure: Callable[[Tensor], Evaluation],
        linearise: Lineariser,
        evaluation: Evaluation,
        rows: Rows,
        aim: Tensor,
        rough: bool = False,
        jacobian: Jacobian | None = None,
    ) -> None:
        self._measure, self._linearise = measure, linearise
        self._parameters = linearise.tape.parameters
        self._start = read(self._parameters)
        self.evaluation, self.rows, self._aim = evaluation, rows, aim
        self.jacobian = jacobian or linearise(rows.on(evaluation.pins[rows.sample]))
        gram = self.jacobian.gram()
        diagonal = gram.diagonal().abs().cpu()  # Where terms cancel, rounding may go below zero.
        self.finite = bool(diagonal.sum().isfinite())
        self.dead = diagonal == 0
        self._unit = float(diagonal.mean()) or 1.0
        self.relative_diagonal = diagonal / self._unit
        # A fix with a feature that no pin has is very cheap to move, and its row dwarfs theirs.
        small = float(diagonal.where(~self.dead, math.nan).nanquantile(0.1)) / self._unit
        self.least_damping = LEAST_DAMPING[diagonal.dtype] * min(1, max(1e-6, 10 * small))
        self._values = evaluation.values(rows)
        self._low, self._high = rows.low + aim, torch.maximum(rows.high - aim, rows.low + aim)
        self.merit = self._merit(self._values)
        near = rows.slack(self._values) < 1.05 * aim
        side = torch.where(self._values - rows.low < rows.high - self._values, 1, -1)
        if rough and isinstance(gram, Tensor):
            gram = GramOperator.of(gram)
        self._dual: Dual = (
            DirectDual(gram, side * near) if isinstance(gram, Tensor) else IterativeDual(gram)
        )

    def take(
        self, damping: float, floor: Tensor, least_gain: float = 0.25
    ) -> tuple[Trial | None, float]:
        """Move to the first trial that the real model confirms. Also gives the next damping."""
        try:
            return self._take(max(damping, self.least_damping), floor, least_gain)
        except RuntimeError:
            write(self._parameters, self._start)
            raise

    def _take(self, damping: float, floor: Tensor, least_gain: float) -> tuple[Trial | None, float]:
        growth = 4.0
        while self.finite and damping < MOST_DAMPING:
            trial = self.corrected(damping, floor)
            promise = self.merit - trial.promised
            if abs(promise) <= 1e-6 * self.merit:
                break
            gain = (self.merit - trial.merit) / abs(promise)
            if gain > least_gain:
                write(self._parameters, trial.point)
                return trial, damping * (0.15 if gain > 0.75 else 0.5)
            del trial  # Its memory is needed for the next.
            damping, growth = damping * growth, growth * 2
        write(self._parameters, self._start)
        return None, damping

    def corrected(
        self, damping: float, floor: Tensor, drift: Sequence[Tensor] | None = None
    ) -> Trial:
        """A trial, solved again with its own nonlinear error for as long as that helps much.

        A correction costs a forward pass and no Jacobian. ``drift`` is a step to take as well.
        """
        offset = torch.zeros_like(self._values)
        if drift is not None:
            offset = self.jacobian.apply(drift).cpu().double()
        plain = self._solve(damping, offset)
        best = trial = self._try(plain, offset, drift)
        promised = trial.promised
        longest = LONGEST_CORRECTION * _length(*plain) if drift is None else math.inf
        for _ in range(CORRECTIONS):
            done = best.merit < math.inf and bool((best.evaluation.slack >= floor).all())
            lost = best.merit - promised
            if done or lost < min(promised / 2, (self.merit - promised) / 5):
                break
            if not trial.error.isfinite().all():
                break
            offset, error = offset + trial.error, trial.error.norm()
            again = self._solve(damping, offset)
            if _length(again.weights - plain.weights, again.moves - plain.moves) > longest:
                break
            trial = self._try(again, offset, drift)
            best = min(best, trial, key=lambda candidate: candidate.merit)
            if not trial.error.norm() < 0.6 * error:
                break
        return replace(best, promised=promised)

    def blame(self, merit: float) -> tuple[Tensor, bool]:
        """How much each row is at fault, and whether even linear rows keep much of ``merit``."""
        if self.finite:
            weights, moves = self._solve(100 * self.least_damping, 0 * self._values)
            if self._merit(self._values + moves) > merit / 4:
                return weights.abs(), True
        return self._shortfall(self._values), False

    def _solve(self, damping: float, offset: Tensor) -> Solution:
        """For rows that start ``offset`` further on."""
        values = self._values + offset
        low, high = self._low - values, self._high - values
        # A band that is narrow beside the distance to go, or the values, acts as an equality. That
        # saves the search for the side on which each such row ends.
        narrow = high - low < max(0.02 * torch.maximum(low, -high).max(), 1e-7 * values.abs().max())
        middle = (low + high) / 2
        low, high = middle.where(narrow, low), middle.where(narrow, high)
        return self._dual.solve(low, high, damping * self._unit)

    def _try(self, solution: Solution, offset: Tensor, drift: Sequence[Tensor] | None) -> Trial:
        weights, predicted = solution.weights, self._values + offset + solution.moves
        steps = self.jacobian.change(weights)
        if drift is not None:
            steps = [
                step + self._linearise.metric.step(i, drift[i]) for i, step in enumerate(steps)
            ]
        point = [(start + steps.pop(0)).to(start.dtype) for start in self._start]
        write(self._parameters, point)
        evaluation = self._measure(self.evaluation.pins)
        values = evaluation.values(self.rows)
        error = values - predicted
        # A row with one bound can overshoot it by any amount at no cost in merit, so a step that
        # lands nowhere near its prediction is refused on that ground.
        tolerated = 2 * max((predicted - self._values).abs().max(), offset.abs().max())
        sound = (
            evaluation.slack.isfinite().all() and error.abs().max() <= tolerated + self._aim.max()
        )
        merit = self._merit(values) if sound else math.inf
        return Trial(point, evaluation, weights, merit, self._merit(predicted), error)

    def _shortfall(self, values: Tensor) -> Tensor:
        return (values - values.clamp(self._low, self._high)).abs()

    def _merit(self, values: Tensor) -> float:
        return float(self._shortfall(values).square().sum())


def _length(weights: Tensor, moves: Tensor) -> float:
    return float((weights @ moves).abs().sqrt())
