"""After training: check pins on the real model, and mend those that broke."""

import glob
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor

from pintune._inputs.numbering import Numbering
from pintune._pins.base import PinSet
from pintune._solver.outcome import Iteration, Reason, Stuck
from pintune._tune.link import LinkLost
from pintune._tune.options import Options
from pintune._tune.problem import Problem
from pintune._tune.solving import solve

GENTLE_HEADROOM = 0.1  # Logits.


def repair(problem: Problem, pins: Tensor, choices: Iterable[Sequence[str]]) -> None:
    """``tune`` with each choice of parameter names in turn, until one is enough, or ``Stuck``."""
    sets = problem.bound.subsets(pins)
    for names in dict.fromkeys(tuple(names) for names in choices if names):
        result = solve(problem.model, sets, None, _least_change(problem, names), check=False)
        problem.history += result.history
        if result.reason is None:
            if checked := result.confidence.get("learn"):
                problem.bound.evaluators.note_odds(pins, checked.after.logit())
            return
        if result.reason is Reason.PROCESS_LOST:
            raise LinkLost("another process failed or died.")
        at_fault = pins[Numbering(list(map(len, sets))).items(result.conflicts)]
        stuck = Stuck(result.reason, at_fault, result.message)
    raise stuck


def mend_sparing(
    problem: Problem, pins: Tensor, spared: Sequence[PinSet], names: Sequence[str]
) -> Sequence[Iteration]:
    """Try, in this process, to mend ``pins`` and keep ``spared``. A failure changes nothing."""
    options = replace(_least_change(problem, names), headroom=GENTLE_HEADROOM, distributed=False)
    result = solve(problem.model, problem.bound.subsets(pins), spared, options, check=False)
    return result.history if result.ok else ()


def _least_change(problem: Problem, names: Sequence[str]) -> Options:
    given = problem.options  # The sets have its confidence by now.
    unmeasured = replace(given, holdout=None, max_flips=None, max_drop=None, confidence=None)
    plain = replace(unmeasured, reach=0, variations=None, perplexity=False, promising=False)
    return replace(plain, params=list(map(glob.escape, names)))
