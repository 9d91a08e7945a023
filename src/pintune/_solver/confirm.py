"""The last word: every pin on the model's own forward path, in the dtype that it is saved in."""

import torch
from torch import Tensor, nn

from pintune._model.precision import is_half, rounded, widened
from pintune._model.state import read, write
from pintune._solver import shrink as shrinking
from pintune._solver.outcome import Reason, Stuck
from pintune._solver.solve import Solver
from pintune._solver.working import WorkingSet

ROUNDS = 12
ALONE = 4  # The tightest pins are also run one at a time, as a server would.


def solve_and_confirm(solver: Solver, model: nn.Module, *, shrink: bool, confirm: bool) -> None:
    """Solve, check for real, and solve again with more slack for pins that fell short.

    The solver's view differs from the real model by rounding to half precision, by a cached
    prefix, and by the batches that pins run in. Without ``confirm`` the caller sweeps for real.
    """
    working, parameters = solver.working, solver.parameters
    half, feeds = is_half(model), solver.board.feeds
    pins, point = working.wanted, read(parameters)
    least = working.goals.least[pins]
    for attempt in range(ROUNDS):
        try:
            with widened(model):
                write(parameters, point)
                try:
                    solver.solve()
                    if shrink and attempt == 0:
                        shrinking.shrink(solver)
                finally:
                    point = read(parameters)
        finally:
            write(parameters, rounded(point, parameters))
        seen = working.slack[pins]
        real = seen.clone()
        if half or solver.board.decodes or (feeds.cached and confirm):
            solver.board.progress.stage("verifying", len(pins))
            real = solver.board.slack(pins, real=True)
        real = _also_alone(working, real)
        short = real <= least / 4
        if not short.any():
            break
        deficit = (seen - real)[short]
        if not (half or solver.board.decodes) and deficit.max() > 10 * least.max():
            feeds.drop_caches()  # They don't tell the whole story of this model.
        working.goals.raise_by(pins[short], deficit.nan_to_num(posinf=0))
        working.admit(pins[short], len(pins))
    if (real <= 0).any():
        raise Stuck(
            Reason.NOT_CONFIRMED,
            pins[real <= 0],
            f"they hold in the solver's precision, but not once rounded to {parameters[0].dtype} "
            "or run in other batches. Widen atol, raise headroom, or tune in float32.",
        )
    working.slack[pins] = real


def _also_alone(working: WorkingSet, slack: Tensor) -> Tensor:
    """``slack`` of the wanted pins, lowered to what the tightest of them have when run alone."""
    pins, board = working.wanted, working.board
    slack, todo = slack.clone(), (slack / working.goals.usual[pins]).argsort()[:ALONE]
    done = torch.zeros(len(pins), dtype=torch.bool)
    while len(todo):
        alone = board.slack(pins[todo], real=True, most=1)
        effect = (alone - slack[todo]).abs().max()
        slack[todo], done[todo] = slack[todo].minimum(alone), True
        todo = (~done & (slack < 2 * effect)).nonzero()[:, 0]
    return slack
