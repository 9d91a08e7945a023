"""For answers that have probabilities: make the fixes sure, and let no pin grow less sure."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from pintune._jacobian.metric import Metric
from pintune._model.precision import solvers_view
from pintune._pins.bound import BoundPins, named
from pintune._pins.confidence import logit
from pintune._solver.ceiling import ceiling
from pintune._solver.harm import HIGHEST_SHARE, RISE, LeastHarm, Soft
from pintune._solver.objective import Objective
from pintune._tune.holdout import Estimate
from pintune._tune.methods.base import Attempt, Method
from pintune._tune.problem import Problem

MOST_CLIMBED = 64  # Answers whose ceiling is sought at once.


@dataclass(frozen=True, kw_only=True)
class LeastHarmMethod(Method):
    reach: float
    aim: float = 0.0
    """In logits. Unlike ``headroom`` it may be missed, since forcing it wrecks a model."""

    mild = True
    rise: ClassVar[float] = RISE
    share: ClassVar[float] = HIGHEST_SHARE

    @contextmanager
    def objectives(self, attempt: Attempt, metric: Metric) -> Iterator[list[Objective]]:
        problem = attempt.problem
        sets, odds = self.guidance or ([], torch.empty(0).double())
        with solvers_view(problem.model):
            require_within_reach(problem, problem.fixes(attempt.holds))
            bound = problem.bound
            guides = BoundPins(bound.evaluators.runner, named("traffic", [*sets]), bound.progress)
            guides.evaluators.add_caches()
            guides.evaluators.hasten()
        soft = Soft(attempt.variations, guides.evaluators.each, odds)
        harm = LeastHarm(metric, self.reach, self.aim, soft, problem.taught, self.rise, self.share)
        with super().objectives(attempt, metric) as exact:
            yield [harm, *exact]
        if harm.withheld is not None:
            problem.estimate = Estimate(len(harm.withheld), int(harm.withheld.sum()))

    @property
    def fallback(self) -> Method:
        return self.extended(Method)


def require_within_reach(problem: Problem, fixes: Tensor) -> None:
    """Refuse a confidence that no weights of the tuned layers can give."""
    if (confidence := problem.options.confidence) is None:
        return
    bound, needed, odds = problem.bound, logit(confidence), problem.bound.evaluators.odds
    # An answer that some pin has with that confidence is within reach of any other.
    sure = bound.subsets((odds > needed).nonzero()[:, 0])
    shown = {
        str(y) for pins in sure for y in pins.y.unique(dim=0 if pins.y.ndim > 1 else None).tolist()
    }
    answers = [str(y) for pins in bound.subsets(fixes) for y in pins.y.tolist()]
    doubtful = {y: pin for y, pin in zip(answers, fixes.tolist(), strict=True) if y not in shown}
    pins = torch.tensor(sorted(doubtful.values())[:MOST_CLIMBED], dtype=torch.long)
    lowest, parameters = math.inf, list(problem.tuned.values())
    for evaluator, _, rows in bound.evaluators.split(pins):
        for at in evaluator.batches(rows, evaluator.tokens):
            lowest = min(lowest, float(ceiling(evaluator, rows[at], parameters, needed).min()))
    if lowest < math.inf:
        most = 1 / (1 + math.exp(-lowest))
        digits = 2 - math.floor(math.log10(min(most, 1 - most)) + 1)
        raise ValueError(
            f"a confidence of {confidence} is out of reach: whatever the tuned layers do, the "
            f"model's head gives one of the answers at most about "
            f"{math.floor(most * 10**digits) / 10**digits:.{digits}f}. Ask for less, or let the "
            "head change too, by naming it in `params=`"
        )
