"""How far a call carries its fixes: the dial, the variations, and the limit of the model's head."""

import math

import torch
from torch import Tensor

from pintune._pins.bound import BoundPins, named
from pintune._pins.confidence import logit
from pintune._solver.ceiling import ceiling
from pintune._tune.problem import Problem
from pintune._tune.variations import MOST_VARIED, novel

USUAL_REACH = 0.5
MOST_CLIMBED = 64  # Answers whose ceiling is sought at once.


def reach_of(problem: Problem) -> float | None:
    """``None`` for the least change, and nothing more."""
    options, sets = problem.options, problem.bound.sets
    usual = options.reach is None and options.headroom is None and not options.shrink
    reach = USUAL_REACH if usual else options.reach or 0
    if other := next((pins for pins in sets if not pins._probabilistic), None):
        if options.variations or (options.reach and not problem.defaults.starts):
            what = "vary has" if problem.defaults.starts else "reach and vary have"
            raise ValueError(f"{what} no meaning for {type(other).__name__}")
        # An edit that carries also spills, so it has to be asked for.
        return (options.reach or None) if problem.defaults.starts else None
    wide = any((options.headroom or 0) > pins.headroom for pins in sets)
    varied = options.variations and options.reach != 0
    return reach if reach or wide or varied or options.confidence else None


def bind_variations(problem: Problem, fixes: Tensor) -> tuple[BoundPins, BoundPins]:
    """Those for the solver, and those that it never sees."""
    bound, options = problem.bound, problem.options
    seen, unseen = [], []
    if options.variations and len(fixes):
        fixes = fixes[:: math.ceil(len(fixes) / MOST_VARIED)]
        seen, unseen = novel(options.variations(bound.refs(fixes)), bound.sets)
    runner, progress = bound.evaluators.runner, bound.progress
    first, second = (BoundPins(runner, named("vary", sets), progress) for sets in (seen, unseen))
    return first, second


def require_within_reach(problem: Problem, fixes: Tensor) -> None:
    """Refuse a confidence that no weights of the tuned layers can give."""
    if (confidence := problem.options.confidence) is None:
        return
    bound, needed, odds = problem.bound, logit(confidence), problem.bound.evaluators.odds
    # An answer that some pin has with that confidence is within reach of any other.
    sure = bound.subsets((odds > needed).nonzero()[:, 0])
    shown = {str(y) for pins in sure for y in pins.y.unique(dim=0).tolist()}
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
            "head change too, by naming it among the params"
        )
