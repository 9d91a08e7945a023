"""The objective of a fix that can ship: carry it over, and let no pin grow less sure.

With ``s`` the log-odds of a sample's answer, and a goal for each,

    minimise  Σ max(0, goal − s)²

over the fixes, their variations, the pins and any guides from a log. A pin's goal lies a little
*above* where it was. So every pin resists from the first step, however saturated it is, while a
rise costs nothing. Each step is a damped Gauss-Newton step on the fixes and a draw of the pins. The
hard bounds are left to ``LeastChange``, which then has little to mend.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from pintune._jacobian.metric import Metric
from pintune._model.evaluator import Evaluator, Evaluators
from pintune._model.readout import Readout
from pintune._model.rows import Rows
from pintune._pins.evaluation import Batch, Evaluation, read
from pintune._solver.few_tokens import FewTokens
from pintune._solver.solve import Solver
from pintune._solver.step import Step, Trial

# In logits, where not said otherwise.
RISE = 1.0  # Of a pin's goal, but no more than half the fixes' aim.
ROOM = 0.3  # Fixes aim at least this far past their bounds.
STRIDE = 2.0  # The most that one step asks of a sample.
VARIED = 0.5  # Variations aim for this share of what fixes do,
VARIED_WEIGHT = 1 / 3  # and count this much.
GUIDE_WEIGHT = 0.3  # So much does a row of a log count.
MOST_GUIDES, NEAR = 128, 0.5  # In a step: the furthest from their goals, of those so near or worse.
REVIEWED = 2.0  # The most that a reviewed row aims for.
SURE_PINS = 0.98  # The quantile of the pins' log-odds that shows how sure this model gets.
# A reach of 1 aims for this share of that, and no headroom goes further, unless it is below so many
# logits. A head has its limit, and straining for it drags every other input along.
HIGHEST_SHARE, HIGHEST = 0.43, 4.0
DAMPING = 0.1  # Times the fixes' mean diagonal entry of the Gram matrix.
# A step is taken even if the shortfall rises by as much as it should have fallen. Many goals lie
# past the head's limit, and waiting for those to be met would double the cost.
LEAST_GAIN = -1.0
STEPS = 12  # Besides those that the worst fix needs. Then it ends once so many steps in a row
CALM, MOST_STEPS = 3, 40  # have met no broken pin.
FEWEST_DRAWN, MOST_DRAWN = 128, 256  # An eighth of the pins is drawn for each step, within these.
WITHHELD, MOST_WITHHELD, FEWEST_WITHHELD = 0.2, 2000, 10
MOST_CANDIDATES = 2**17  # The tightest pins. Others would seldom be drawn.
LAST_STEPS = 4  # The withheld pins take part in these.
FIXES_FRESH, PINS_FRESH = 2, 8  # After so many steps on a few of its tokens, a sample runs on all.
NEGLIGIBLE = 0.02  # A soft minimum reads every token, but most of them by less than this share.
ODDS, SLACK, ANSWER = range(3)


class Scores(Readout):
    """For each sample: its log-odds, the slack of its pin, and that of its answer alone."""

    def __init__(self, pins: Readout, weight: float, count: int) -> None:
        self._pins, self._weight, self._names = pins, weight, pins._names
        self.last = torch.full((count, 3), math.nan, dtype=torch.float64)

    def _outputs(self, model: nn.Module, run: Callable[..., Tensor], batch: Any) -> Tensor:
        return self._pins._outputs(model, run, batch)

    def _invoke(self, model: nn.Module, batch: Any, **options: Any) -> Any:
        return self._pins._invoke(model, batch, **options)

    def _values(self, outputs: Tensor, rows: Tensor) -> Tensor:
        odds = self._pins._odds(outputs, rows)
        assert odds is not None
        score = -(-odds.reshape(len(rows), -1)).logsumexp(1)  # A soft minimum.
        views = self._pins._values, self._pins._margins
        slacks = [self._pins._slack(view(outputs, rows), rows) for view in views]
        values = torch.stack([self._weight * score, *slacks], 1)
        self.last[rows] = values.detach()
        return values

    def _slack(self, values: Tensor, rows: Tensor) -> Tensor:
        return values[:, SLACK]


@dataclass(frozen=True)
class Soft:
    """Samples with goals and no pins."""

    variations: Sequence[Evaluator]
    guides: Sequence[Evaluator]
    odds: Tensor  # The guides' goals.


@dataclass
class LeastHarm:
    """Fixes aim for ``headroom``, or for what ``reach`` makes of the log-odds of sure pins."""

    metric: Metric
    reach: float
    headroom: float
    soft: Soft
    taught: int  # The pins to learn from here on were only reviewed.
    rise: float
    share: float  # Of the sure pins' log-odds, at a reach of 1.
    # Whether each pin that took no part at first had lost its answer by then.
    withheld: Tensor | None = field(default=None, init=False)

    def minimise(self, solver: Solver) -> None:
        wanted, slack = solver.working.wanted, solver.working.slack
        fixes, pins = wanted[slack[wanted] <= 0], wanted[slack[wanted] > 0]
        if not len(fixes):
            return
        odds = solver.bound.evaluators.odds
        descent = _Descent(solver, fixes, self.soft)
        start = descent.read(fixes)
        needed = _column(start, ODDS) - start.slack + ROOM
        # The twin of a pin that holds is only mended.
        own = len(solver.bound.original or solver.bound)
        new, high = slack[fixes % own] <= 0, self._aim(odds[pins])
        taught = new & (fixes % own < self.taught)
        aims = torch.where(taught, high, min(high, REVIEWED))
        descent.goal[fixes] = needed.maximum(aims).where(new, needed + RISE)
        aim = float(descent.goal[fixes[taught] if taught.any() else fixes].median())
        descent.goal[descent.variations] = min(aim, VARIED * aim)
        descent.goal[pins] = slack[pins] + min(self.rise, max(aim, ROOM) / 2)
        way = float((descent.goal[fixes] - _column(start, ODDS)).max())
        steps = STEPS + min(math.ceil(way / STRIDE), STEPS)
        steps = math.ceil(steps * math.sqrt(max(1, len(fixes) / MOST_DRAWN)))

        pins = descent.shuffled(pins)
        count = min(int(WITHHELD * int((pins < own).sum())), MOST_WITHHELD)
        withheld = pins[pins < own][: count if count >= FEWEST_WITHHELD else 0]
        descent.run(pins[~torch.isin(pins % own, withheld)], steps, steps)
        if len(withheld):
            evaluation = descent.read(withheld)
            self.withheld = _column(evaluation, ANSWER) <= 0
            fallen = withheld[(evaluation.slack - descent.goal[withheld]).argsort()]
            descent.pressed = torch.cat([descent.pressed, fallen[: FEWEST_DRAWN // 2]])
        descent.run(pins, LAST_STEPS, MOST_STEPS - steps)

    def _aim(self, odds: Tensor) -> float:
        """Below zero for a model that is seldom sure of one class in many."""
        sure = float(odds.sort().values[int(SURE_PINS * len(odds))]) if len(odds) else 0.0
        aim = sure if sure < 0 else math.sqrt(self.reach) * self.share * sure
        headroom = min(self.headroom, max(HIGHEST_SHARE * sure, HIGHEST))
        return max(aim, headroom) if headroom else aim


class _Descent:
    """Samples are numbered through the solver's pins, the variations, and then the guides."""

    def __init__(self, solver: Solver, fixes: Tensor, soft: Soft) -> None:
        self._solver, self._fixes, given = solver, fixes, solver.bound.evaluators
        kinds = (given.each, 1.0), (soft.variations, VARIED_WEIGHT), (soft.guides, GUIDE_WEIGHT)
        weighted = [(e, weight**0.5) for evaluators, weight in kinds for e in evaluators]
        scored = [copy.copy(evaluator) for evaluator, _ in weighted]  # They share the caches.
        for evaluator, (_, weight) in zip(scored, weighted, strict=True):
            evaluator.readout = Scores(evaluator.readout, weight, len(evaluator.inputs))
        evaluators, own = Evaluators(given.runner, [*map(FewTokens.of, scored)]), solver.linearise
        self._evaluators, self._age = evaluators, torch.zeros(evaluators.numbering.total)
        self._weight = evaluators.numbering.spread([weight for _, weight in weighted])
        draw = torch.Generator().manual_seed(0)
        self._linearise = replace(own, evaluators=evaluators, negligible=NEGLIGIBLE, sketches=draw)
        self._generator = torch.Generator().manual_seed(0)
        self.read = partial(read, evaluators)
        others = torch.arange(len(solver.bound), len(self._weight))
        self.variations, self._guides = others.tensor_split([len(others) - len(soft.odds)])
        self.goal = torch.full_like(self._weight, math.nan)
        self.goal[self._guides] = soft.odds
        self.pressed = fixes[:0]  # The pins that resisted the last step most.

    def shuffled(self, samples: Tensor) -> Tensor:
        return samples[torch.randperm(len(samples), generator=self._generator)]

    def run(self, pins: Tensor, fewest: int, most: int) -> None:
        """Tight pins are drawn more often: they stand for the inputs that flip."""
        solver, calm = self._solver, 0
        size = min(max(len(pins) // 8, FEWEST_DRAWN, len(self._fixes)), MOST_DRAWN, len(pins))
        pins = pins[solver.working.slack[pins].argsort()][:MOST_CANDIDATES]
        chance = 1 / (torch.arange(len(pins), dtype=torch.float64) + size)
        for number in range(max(fewest, most)):
            if number >= fewest and calm >= CALM:
                return
            solver.bound.progress.stage("learning the fixes", max(fewest, number + 1), number)
            drawn = pins[chance.multinomial(size, generator=self._generator)] if size else pins
            old, new = torch.cat([self.pressed, drawn]), self.shuffled(self._fixes)[:MOST_DRAWN]
            varied = self.shuffled(self.variations)[: max(len(new), FEWEST_DRAWN // 4)]
            samples = torch.cat([new, varied, old, self._straying()]).unique()
            hard, kept = samples < len(solver.bound), torch.isin(samples, old)
            self._age[samples] += torch.where(kept, 1 / PINS_FRESH, 1 / FIXES_FRESH)
            self._refresh(samples[self._age[samples] > 1])
            step = partial(self._step, samples, hard & ~kept, kept)
            slack, trial = solver.linearise.budget.fitting(step)
            calm = calm + 1 if (slack[hard] > 0).all() else 0
            if trial is None:
                return
            solver.log(trial.evaluation.slack[hard], trial.weights)
            force = trial.weights.where(kept, 0).topk(size // 2)
            self.pressed = samples[force.indices[force.values > 0]]

    def _refresh(self, samples: Tensor) -> None:
        self._age[samples] = 0
        for evaluator, _, rows in self._evaluators.split(samples):
            if isinstance(evaluator, FewTokens):
                evaluator.refresh(rows)

    def _straying(self) -> Tensor:
        if not len(guides := self._guides):
            return guides
        short = self.goal[guides] - _column(self.read(guides), ODDS) / self._weight[guides]
        return guides[short.topk(min(MOST_GUIDES, int((short > -NEAR).sum()))).indices]

    def _step(self, samples: Tensor, fix: Tensor, kept: Tensor) -> tuple[Tensor, Trial | None]:
        """Also gives the slack before it."""
        weight, zeros = self._weight[samples], torch.zeros(len(samples)).double()
        rows = Rows(samples, torch.where(kept, SLACK, ODDS), zeros, zeros + math.inf)
        jacobian, evaluation = self._linearise(rows), self._last_read(samples)
        rows = rows.on(torch.arange(len(samples)))
        low = torch.minimum(self.goal[samples] * weight, evaluation.values(rows) + STRIDE * weight)
        rows = replace(rows, low=low)
        step = Step(self.read, self._linearise, evaluation, rows, zeros, jacobian=jacobian)
        damping = DAMPING * float(step.relative_diagonal[fix].mean())
        trial = step.take(damping, zeros - math.inf, LEAST_GAIN)[0] if damping > 0 else None
        return evaluation.slack, trial

    def _last_read(self, samples: Tensor) -> Evaluation:
        """A Jacobian runs its samples, and so reads them too."""
        batches = []
        for evaluator, at, rows in self._evaluators.split(samples):
            values = cast(Scores, evaluator.readout).last[rows]
            batches.append(Batch(evaluator.readout, at, rows, values, values[:, SLACK]))
        return Evaluation(samples, batches)


def _column(evaluation: Evaluation, column: int) -> Tensor:
    at = torch.arange(len(evaluation.pins))
    return evaluation.values(Rows(at, torch.full_like(at, column), at, at))
