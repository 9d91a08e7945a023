"""The last word: every pin in every runtime, with the weights in the dtype that is saved."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pintune._model.precision import is_half, rounded, widened
from pintune._model.state import read, write
from pintune._runtimes.base import Runtime
from pintune._solver.objective import LeastChange, Objective
from pintune._solver.outcome import Reason, Stuck
from pintune._solver.solve import Solver
from pintune._solver.working import WorkingSet

ROUNDS = 12
ALONE = 4  # The tightest pins are also run one at a time, as a server would.


def solve_and_confirm(
    solver: Solver, objectives: Sequence[Objective], model: nn.Module, *, confirm: bool
) -> None:
    """Solve, check for real, and solve again with more slack for pins that fell short.

    The solver's view differs from a runtime's by rounding to half precision, by a cached prefix,
    and by the batches that pins run in. Without ``confirm``, the caller sweeps without the cache.
    """
    working, parameters, bound = solver.working, solver.parameters, solver.bound
    pins, point = working.wanted, read(parameters)
    least = working.goals.least[pins]
    inexact = [is_half(model) or bool(bound.noise(runtime).any()) for runtime in bound.runtimes]
    for _ in range(ROUNDS):
        try:
            with widened(model):
                write(parameters, point)
                try:
                    for objective in objectives:
                        solver = solver.under(objective.metric)
                        objective.minimise(solver)
                finally:
                    point = read(parameters)
        finally:
            write(parameters, rounded(point, parameters))
        objectives, seen, verdicts = [LeastChange(objectives[-1].metric)], working.slack[pins], []
        for runtime, differs in zip(bound.runtimes, inexact, strict=True):
            runtime.prepare(model)
            bound.progress.stage("verifying", len(pins))
            sweep = differs or (bound.evaluators.cached and confirm)
            slack = _also_alone(working, runtime, bound.slack(pins, runtime) if sweep else seen)
            if not differs and ((seen - slack)[slack <= least / 4] > 10 * least.max()).any():
                bound.evaluators.drop_caches()  # They don't tell the whole story of this model.
            verdicts.append(slack)
        real = torch.stack(verdicts).amin(0)
        short = real <= least / 4
        if not short.any():
            break
        working.goals.raise_by(pins[short], (seen - real)[short].nan_to_num(posinf=0))
        working.admit(pins[short], len(pins))
    if (real <= 0).any():
        raise Stuck(
            Reason.NOT_CONFIRMED,
            pins[real <= 0],
            f"they hold in the solver's precision, but not once rounded to {parameters[0].dtype} "
            "or run in other batches. Widen atol, raise headroom, or tune in float32.",
        )
    working.slack[pins] = real


def _also_alone(working: WorkingSet, runtime: Runtime, slack: Tensor) -> Tensor:
    """``slack`` of the wanted pins, lowered to what the tightest of them have when run alone."""
    pins = working.wanted
    slack, todo = slack.clone(), (slack / working.goals.usual[pins]).argsort()[:ALONE]
    done = torch.zeros(len(pins), dtype=torch.bool)
    while len(todo):
        alone = working.bound.slack(pins[todo], runtime, alone=True)
        effect = (alone - slack[todo]).abs().max()
        slack[todo], done[todo] = slack[todo].minimum(alone), True
        todo = (~done & (slack < 2 * effect)).nonzero()[:, 0]
    return slack
