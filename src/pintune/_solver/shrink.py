"""The paper's phase 2: the smallest parameters that keep the pins."""

import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from pintune._jacobian.metric import Metric
from pintune._model.state import read, write
from pintune._solver.outcome import Stuck
from pintune._solver.solve import Solver
from pintune._solver.step import FIRST_DAMPING

ROUNDS = 200
SMALLEST_SHARE = 1e-3
# A round that gains less than this of what the pull asked for has reached a local minimum.
LEAST_GAIN = 1e-3


class Shrink:
    """The objective ``‖θ‖²``."""

    metric = Metric()

    def minimise(self, solver: Solver) -> None:
        """Pull the parameters towards zero along the pins' constraints, and mend what bends.

        Starts and ends with every pin holding. A round that doesn't shrink the norm is undone.
        """
        working, parameters = solver.working, solver.parameters
        working.admit(working.wanted, working.most_rows // 8)
        share = 0.25
        for _ in range(ROUNDS):
            before, slack = read(parameters), working.slack.clone()
            size = _size(before)
            if share < SMALLEST_SHARE or size == 0:
                return
            gain = 1 - _size(parameters) / size if _pull(solver, share) else -1
            if gain <= 0:
                write(parameters, before)
                working.slack = slack
                share /= 3
            elif gain < LEAST_GAIN * share:
                return
            else:
                share = min(0.5, share * 1.5)


def _pull(solver: Solver, share: float) -> bool:
    working = solver.working
    evaluation = working.read()
    drift = [-share * parameter.detach() for parameter in solver.parameters]
    if len(working.rows(evaluation)):
        step = solver.linearise.budget.fitting(partial(solver.linearised, evaluation))
        if not step.finite:
            return False
        trial = step.corrected(step.least_damping, solver.goals.floor[working.pins], drift)
        if trial.merit == math.inf:
            return False
        write(solver.parameters, trial.point)
        solver.record(step, trial)
        del step, trial
    else:
        write(solver.parameters, [p + d for p, d in zip(solver.parameters, drift, strict=True)])
    solver.damping = FIRST_DAMPING
    try:
        solver.settle()
        while working.search():
            solver.settle()
    except Stuck:
        return False
    return True


def _size(tensors: Sequence[Tensor]) -> float:
    return sum(float(tensor.detach().square().sum()) for tensor in tensors)
