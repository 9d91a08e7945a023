"""After training: check pins on the real model, and mend those that broke."""

import glob
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor

from pintune._inputs.numbering import Numbering
from pintune._solver.outcome import Stuck
from pintune._tune.problem import Problem
from pintune._tune.solving import solve


def repair(problem: Problem, pins: Tensor, choices: Iterable[Sequence[str]]) -> None:
    """``tune`` with each choice of parameter names in turn, until one is enough, or ``Stuck``."""
    sets = problem.bound.subsets(pins)
    given = problem.options  # The sets have its confidence by now.
    unmeasured = replace(given, holdout=None, max_flips=None, max_drop=None, confidence=None)
    least_change = replace(unmeasured, reach=0, variations=None)
    for names in dict.fromkeys(tuple(names) for names in choices if names):
        options = replace(least_change, params=list(map(glob.escape, names)))
        result = solve(problem.model, sets, None, options, check=False)
        problem.history += result.history
        if result.reason is None:
            if checked := result.confidence.get("learn"):
                problem.bound.evaluators.note_odds(pins, checked.after.logit())
            return
        at_fault = pins[Numbering(list(map(len, sets))).items(result.conflicts)]
        stuck = Stuck(result.reason, at_fault, result.message)
    raise stuck
