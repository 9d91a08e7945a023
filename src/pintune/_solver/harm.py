"""The objective of a fix that can ship: carry it over, and let no pin grow less sure.

With ``s`` the log-odds of a sample's answer, and a goal for each,

    minimise  Σ max(0, goal − s)²

over the fixes, their variations and the pins. A pin's goal lies a little *above* where it was. So
every pin resists from the first step, however saturated it is, while a rise costs nothing. Each
step is a damped Gauss-Newton step on the fixes and a draw of the pins. The hard bounds are left to
``LeastChange``, which then has little to mend.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pintune._jacobian.linearise import Lineariser
from pintune._jacobian.metric import Metric
from pintune._model.evaluator import Evaluator, Evaluators
from pintune._model.readout import Readout
from pintune._model.rows import Rows
from pintune._pins.reading import Reading, read
from pintune._solver.solve import Solver
from pintune._solver.step import Step, Trial

# In logits, where not said otherwise.
RISE = 1.25  # Of a pin's goal, but no more than half the fixes' aim.
ROOM = 0.3  # Fixes aim at least this far past their bounds.
STRIDE = 2.0  # The most that one step asks of a sample.
VARIED = 0.5  # Variations aim for this share of what fixes do,
VARIED_WEIGHT = 1 / 3  # and count this much.
# No fix aims past this share of the pins' median, or this many logits if that is more. A head has
# its limit, and straining for it drags every other input along.
HIGHEST_SHARE, HIGHEST = 0.8, 4.0
DAMPING = 0.1  # Times the fixes' mean diagonal entry of the Gram matrix.
STEPS, MOST_STEPS = 16, 30  # Besides, and with, those that the worst fix needs to reach its goal.
DRAWN = 128  # Fresh pins in a step. Half as many of those that resisted most are carried over.
MOST_FIXES = 256  # In a step.
WITHHELD, MOST_WITHHELD, FEWEST_WITHHELD = 0.2, 2000, 10
LAST_STEPS = 4  # The withheld pins take part in these.
SCORE, ANSWER, SLACK = range(3)


class Scores(Readout):
    """For each sample: its log-odds, the slack of its answer alone, and that of its whole pin."""

    def __init__(self, pins: Readout, weight: float) -> None:
        self._pins, self._weight = pins, weight

    def _outputs(self, model: nn.Module, run: Callable[..., Tensor], batch: Any) -> Tensor:
        return self._pins._outputs(model, run, batch)

    def _values(self, outputs: Tensor, rows: Tensor) -> Tensor:
        odds = self._pins._odds(outputs, rows)
        assert odds is not None
        score = -(-odds.reshape(len(rows), -1)).logsumexp(1)  # A soft minimum.
        views = self._pins._margins, self._pins._values
        slacks = [self._pins._slack(view(outputs.detach(), rows), rows) for view in views]
        return torch.stack([self._weight * score, *slacks], 1)

    def _slack(self, values: Tensor, rows: Tensor) -> Tensor:
        return values[:, SLACK]


@dataclass
class LeastHarm:
    """Fixes aim for ``headroom``, or for the share ``reach`` of the pins' median log-odds."""

    metric: Metric
    reach: float
    headroom: float
    variations: Sequence[Evaluator]
    # Pins that took no part at first, and whether each had lost its answer by then.
    withheld: tuple[Tensor, Tensor] | None = field(default=None, init=False)

    def minimise(self, solver: Solver) -> None:
        wanted, slack = solver.working.wanted, solver.working.slack
        fixes, pins = wanted[slack[wanted] <= 0], wanted[slack[wanted] > 0]
        if not len(fixes):
            return
        descent = _Descent(solver, self.variations)
        pins = descent.shuffled(pins)
        count = min(int(WITHHELD * len(pins)), MOST_WITHHELD)
        withheld = pins[: count if count >= FEWEST_WITHHELD else 0]

        typical = float(descent.scores(pins[:512]).median()) if len(pins) else 0.0
        aim = min(max(self.reach * typical, self.headroom), max(HIGHEST_SHARE * typical, HIGHEST))
        aim = min(aim, typical) if typical < 0 and not self.headroom else aim
        start = descent.read(fixes)
        needed = _column(start, SCORE) - start.slack + ROOM
        descent.goal[fixes] = needed.clamp(min=aim)
        aim = float(descent.goal[fixes].median())
        descent.goal[descent.variations] = min(aim, VARIED * aim)
        way = float((descent.goal[fixes] - _column(start, SCORE)).max())
        steps = min(STEPS + math.ceil(way / STRIDE), MOST_STEPS)
        steps = math.ceil(steps * math.sqrt(max(1, len(fixes) / MOST_FIXES)))

        size = max(DRAWN, min(len(fixes), MOST_FIXES))
        draws = descent.draws(pins[len(withheld) :], steps - LAST_STEPS, size)
        last = descent.draws(pins, LAST_STEPS, size)
        known = torch.cat([withheld, *draws, *last]).unique()
        descent.goal[known] = descent.scores(known) + min(RISE, max(aim, 0) / 2)

        descent.run(fixes, draws)
        if len(withheld):
            reading = descent.read(withheld)
            self.withheld = withheld, _column(reading, ANSWER) <= 0
            fallen = withheld[(_column(reading, SCORE) - descent.goal[withheld]).argsort()]
            descent.pressed = torch.cat([descent.pressed, fallen[: DRAWN // 2]])
        descent.run(fixes, last)


class _Descent:
    """Samples are numbered through the solver's pins, and then the variations."""

    def __init__(self, solver: Solver, variations: Sequence[Evaluator]) -> None:
        self._solver, given = solver, solver.bound.evaluators
        weighted = [(e, 1.0) for e in given.each] + [(e, VARIED_WEIGHT**0.5) for e in variations]
        evaluators = [copy.copy(evaluator) for evaluator, _ in weighted]  # They share the caches.
        for evaluator, (_, weight) in zip(evaluators, weighted, strict=True):
            evaluator.readout = Scores(evaluator.readout, weight)
        self._evaluators = Evaluators(given.runner, evaluators)
        self._weight = self._evaluators.numbering.spread([weight for _, weight in weighted])
        own = solver.linearise
        self._linearise = Lineariser(self._evaluators, own.tape, own.metric, own.budget)
        self._generator = torch.Generator().manual_seed(0)
        self.read = partial(read, self._evaluators)
        self.variations = torch.arange(len(solver.bound), len(self._weight))
        self.goal = torch.full_like(self._weight, math.nan)
        self.pressed = self.variations[:0]

    def scores(self, samples: Tensor) -> Tensor:
        return _column(self.read(samples), SCORE)

    def shuffled(self, samples: Tensor) -> Tensor:
        return samples[torch.randperm(len(samples), generator=self._generator)]

    def draws(self, pins: Tensor, steps: int, size: int) -> list[Tensor]:
        """Tight pins are drawn more often: they stand for the inputs that flip."""
        if len(pins) <= size:
            return [pins] * steps
        pins = pins[self._solver.working.slack[pins].argsort()]
        chance = 1 / (torch.arange(len(pins), dtype=torch.float64) + size)
        return [pins[chance.multinomial(size, generator=self._generator)] for _ in range(steps)]

    def run(self, fixes: Tensor, draws: Sequence[Tensor]) -> None:
        solver = self._solver
        for number, drawn in enumerate(draws):
            solver.bound.progress.stage("learning the fixes", len(draws), number)
            some = self.shuffled(fixes)[:MOST_FIXES]
            varied = self.shuffled(self.variations)[: max(len(some), DRAWN // 4)]
            samples = torch.cat([some, varied, self.pressed, drawn]).unique()
            hard, fix = samples < len(solver.bound), torch.isin(samples, some)
            trial = solver.linearise.budget.fitting(partial(self._step, samples, fix))
            if trial is None:
                continue
            solver.log(trial.reading.slack[hard], trial.weights)
            force = trial.weights.where(hard & ~fix, 0)
            most = force.topk(min(DRAWN // 2, len(force)))
            self.pressed = samples[most.indices[most.values > 0]]

    def _step(self, samples: Tensor, fix: Tensor) -> Trial | None:
        reading, weight = self.read(samples), self._weight[samples]
        low = torch.minimum(self.goal[samples] * weight, _column(reading, SCORE) + STRIDE * weight)
        at, zeros = torch.arange(len(samples)), torch.zeros_like(low)
        rows = Rows(at, torch.full_like(at, SCORE), low, low + math.inf)
        step = Step(self.read, self._linearise, reading, rows, zeros)
        damping = DAMPING * float(step.relative_diagonal[fix].mean())
        return step.take(damping, zeros - math.inf)[0] if damping > 0 else None


def _column(reading: Reading, column: int) -> Tensor:
    at = torch.arange(len(reading.pins))
    return reading.values(Rows(at, torch.full_like(at, column), at, at)) if len(at) else at.double()
