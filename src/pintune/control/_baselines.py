"""The two methods that the paper compares itself with, both minimised by L-BFGS."""

import math

import torch
from torch import Tensor

from pintune.control._checks import Array, count, positive
from pintune.control._history import History, Run
from pintune.control._reach import require_controllable
from pintune.control._system import ControlledODE

MEMORY = 30
# The cost has settled when it falls by less than this share over this many steps.
SETTLED, WINDOW = 1e-3, 20


def q_folded(
    model: ControlledODE,
    x: Array,
    y: Array,
    *,
    weight: float = 0.0,
    atol: float = 1e-2,
    max_steps: int = 5000,
) -> History:
    """Minimise the ensemble cost Σᵢ‖Cφ_T(u, xⁱ) − yⁱ‖² + λ∫‖u‖² dt over all samples at once.

    A batch of q states is the paper's stacked state of size n̄q, without the zero blocks. The run
    starts from the model's control: the paper's baseline is a fresh model for each new sample.

    ``weight`` is λ. With λ = 0 the run converges when every error is at most ``atol``; with
    λ > 0, when the cost has settled. The model keeps the last control either way.
    """
    run = Run(model, x, y)
    return _minimise(run, "q-folded", 0, torch.zeros_like(run.start), weight, atol, max_steps)


def penalty_method(
    model: ControlledODE,
    x: Array,
    y: Array,
    *,
    held: int,
    weight: float = 1e-2,
    atol: float = 1e-2,
    max_steps: int = 5000,
) -> History:
    """Minimise Σᵢ‖Cφ_T(u, xⁱ) − yⁱ‖² + λ∫‖u − u_old‖² dt over the rows after the first ``held``.

    u_old is the model's control at the call. The held rows take no part in the cost: the history
    shows what becomes of them. The other arguments are those of ``q_folded``.
    """
    run = Run(model, x, y)
    held = count("held", held, 0, len(run.targets) - 1)
    return _minimise(run, "penalty", held, run.start, weight, atol, max_steps)


def _minimise(
    run: Run, name: str, held: int, anchor: Tensor, weight: float, atol: float, max_steps: int
) -> History:
    weight, atol = positive("weight", weight, or_zero=True), positive("atol", atol)
    max_steps = count("max_steps", max_steps)
    cost = _Cost(run, held, anchor, weight)
    search = torch.optim.LBFGS(
        [cost.u],
        max_iter=1,
        max_eval=25,
        history_size=MEMORY,
        line_search_fn="strong_wolfe",
        tolerance_grad=0,
        tolerance_change=0,
    )
    values = [cost()]
    settled = False
    while len(values) <= max_steps and not settled:
        if weight == 0 and run.errors[held:].max() <= atol:
            break
        search.step(cost)
        values.append(cost())
        if not values[-1] < values[-2]:
            settled = True
        else:
            run.accept(name, cost.flow)
            settled = len(values) > WINDOW and values[-1] > (1 - SETTLED) * values[-1 - WINDOW]
    met = bool(run.errors[held:].max() <= atol)
    if not met:
        require_controllable(run, held + int(run.errors[held:].argmax()), atol)
    return run.commit(converged=settled if weight else met)


class _Cost:
    """The closure for L-BFGS. It remembers its last point, which each step asks for again."""

    def __init__(self, run: Run, held: int, anchor: Tensor, weight: float) -> None:
        self.run, self.held, self.anchor, self.weight = run, held, anchor, weight
        self.u = run.flow.u.clone().requires_grad_()
        self.first = self._evaluate()

    def __call__(self) -> float:
        if not torch.equal(self.u, self.flow.u):
            self._evaluate()
        if self.flow.finite and math.isfinite(self.value) and self.gradient.isfinite().all():
            self.u.grad = self.gradient
            return self.value
        # The line search cannot compare NaN, but it backs away from a cost that is merely high.
        self.u.grad = torch.zeros_like(self.u)
        return 2 * self.first + 1

    @torch.enable_grad()
    def _evaluate(self) -> float:
        u = self.u.detach().clone().requires_grad_()
        self.flow = self.run.flow.under(u)
        misfit = (self.flow.endpoints - self.run.targets)[self.held :].square().sum()
        cost = misfit + self.weight * self.run.model.dt * (u - self.anchor).square().sum()
        (self.gradient,) = torch.autograd.grad(cost, u)
        self.flow = self.flow.detach()
        self.value = float(cost.detach())
        return self.value
