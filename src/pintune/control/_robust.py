"""Make end-points less sensitive to a disturbance of the control (after arXiv 2509.18034)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pintune.control._checks import Array, count, first, positive
from pintune.control._controls import l2_norm
from pintune.control._flow import Flow
from pintune.control._history import History, Run
from pintune.control._samples import flow_of
from pintune.control._subspaces import onto_kernel, rank_tolerance
from pintune.control._system import ControlledODE

# The largest shift has corners wherever two outputs tie. Its stand-in is this norm of all shifts.
SHARPNESS = 16
CORRECTIONS = 8
HALVINGS = 12


def worst_shift(model: ControlledODE, x: Array, radius: float = 1.0) -> Tensor:
    """Return how far a disturbance ‖ε‖∞ ≤ ρ of the control can move each output, to first order.

    That is ρ‖row of L‖₁, as ``(samples, n_out)``, with ρ = ``radius``. The disturbance that
    attains it is ρ·sign(row).
    """
    return positive("radius", radius) * _shifts(flow_of(model, x))


@dataclass(frozen=True, eq=False, repr=False)
class RobustHistory(History):
    """A ``History`` with ``shifts``: the largest ``worst_shift`` per unit of radius, by row."""

    shifts: Tensor

    def __repr__(self) -> str:
        shifts = f"worst shift {self.shifts[0]:.3g} -> {self.shifts[-1]:.3g}"
        return f"{super().__repr__()[:-1]}, {shifts})"


@torch.no_grad()
def robustify(
    model: ControlledODE,
    x: Array,
    y: Array,
    *,
    atol: float = 1e-4,
    step_size: float = 0.3,
    max_steps: int = 100,
) -> RobustHistory:
    """Lower the largest ``worst_shift`` of the samples, while each stays within ``atol`` of ``y``.

    The control must memorize the samples already. Each step follows the shifts' gradient projected
    on K(u, X), then Gauss-Newton corrections bring the end-points back. To first order the best
    control does not depend on the radius, so none is asked for. The run ends after ``max_steps``,
    or converges when no step of up to ``step_size`` in L² helps.
    """
    atol, step_size = positive("atol", atol), positive("step_size", step_size)
    max_steps = count("max_steps", max_steps)
    run = Run(model, x, y)
    if (row := first(run.errors > atol)) is not None:
        raise ValueError(
            f"row {row} has an error of {run.errors[row]:.2g}, above atol={atol:g}: "
            "learn the samples first, or raise atol"
        )
    anchor = run.flow.endpoints
    shifts = [float(_shifts(run.flow).max())]
    length: float | None = step_size
    while length is not None and len(shifts) <= max_steps:
        length = _descend(run, anchor, atol, min(2 * length, step_size), ceiling=shifts[0])
        if length is not None:
            shifts.append(float(_shifts(run.flow).max()))
    history = run.commit(converged=length is None)
    return RobustHistory(**vars(history), shifts=torch.tensor(shifts, dtype=torch.float64))


def _descend(run: Run, anchor: Tensor, atol: float, length: float, ceiling: float) -> float | None:
    """Take one step, and return its length. None if every length tried fails."""
    flow = run.flow
    with torch.enable_grad():
        u = flow.u.clone().requires_grad_()
        objective = _soft_worst(flow.under(u))
        if not objective.requires_grad:  # L is the same for every control
            return None
        (gradient,) = torch.autograd.grad(objective, u, materialize_grads=True)
    direction = onto_kernel(flow.operator.flatten(0, 1), gradient)
    size = l2_norm(flow.model, direction)
    for _ in range(HALVINGS if size > 0 else 0):
        trial = _correct(run, flow.under(flow.u - length / size * direction), anchor, atol)
        if trial and _soft_worst(trial) < objective and _shifts(trial).max() <= ceiling:
            run.accept("robustify", trial)
            return length
        length /= 2
    return None


def _correct(run: Run, flow: Flow, anchor: Tensor, atol: float) -> Flow | None:
    """Return a nearby flow in which the pins hold, if Gauss-Newton steps find one."""
    previous = float("inf")
    for _ in range(CORRECTIONS):
        residual = (flow.endpoints - anchor).flatten()
        if not (flow.finite and residual.norm() < previous):
            break
        if run.errors_of(flow).max() <= atol:
            return flow
        previous = float(residual.norm())
        inverse = torch.linalg.pinv(flow.operator.flatten(0, 1).T, rtol=rank_tolerance(residual))
        flow = flow.under(flow.u - residual @ inverse)
    return None


def _shifts(flow: Flow) -> Tensor:
    return flow.operator.abs().sum(2)


def _soft_worst(flow: Flow) -> Tensor:
    shifts = _shifts(flow)
    # Scaled, or the power would overflow float32.
    scale = shifts.detach().max().clamp_min(torch.finfo(shifts.dtype).tiny)
    return scale * torch.linalg.vector_norm(shifts / scale, SHARPNESS)
