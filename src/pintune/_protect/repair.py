"""After training: check pins on the real model, and mend those that broke."""

import glob
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from pintune._inputs.numbering import Numbering
from pintune._pins.base import Pins, PinSet
from pintune._solver.outcome import Iteration, Reason, Stuck
from pintune._tune.holdout import Limits
from pintune._tune.link import LinkLost
from pintune._tune.methods.base import Method
from pintune._tune.methods.choice import default_method
from pintune._tune.problem import Problem
from pintune._tune.result import Result
from pintune._tune.solving import solve

GENTLE_HEADROOM = 0.1  # Logits.


def repair(
    problem: Problem, pins: Tensor, choices: Iterable[Sequence[str]], headroom: float | None = None
) -> None:
    """``tune`` with each choice of parameter names in turn, until one is enough, or ``Stuck``."""
    sets = problem.bound.subsets(pins)
    for names in dict.fromkeys(tuple(names) for names in choices if names):
        result = _mend(problem, sets, None, names, headroom)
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
    result = _mend(
        problem, problem.bound.subsets(pins), spared, names, GENTLE_HEADROOM, distributed=False
    )
    return result.history if result.ok else ()


def _mend(
    problem: Problem,
    pins: Pins,
    spared: Pins,
    names: Sequence[str],
    headroom: float | None,
    **more: Any,
) -> Result:
    """The sets have the call's confidence by now."""
    unmeasured = replace(problem.options, holdout=None, limits=Limits(), confidence=None, **more)
    options = replace(unmeasured, params=list(map(glob.escape, names)), repairing=True)
    method = default_method(problem.model, pins, spared, Method(headroom=headroom), reach=0)
    return solve(problem.model, pins, spared, options, method, check=False)
