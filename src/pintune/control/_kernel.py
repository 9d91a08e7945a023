"""The changes of the control that leave given end-points where they are, to first order."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pintune.control._checks import Array
from pintune.control._controls import control_like
from pintune.control._samples import flow_of, targets_of
from pintune.control._subspaces import onto_kernel, rank_tolerance
from pintune.control._system import ControlledODE

MAX_BASIS_PARAMETERS = 8192


def kernel(model: ControlledODE, x: Array, *, rtol: float | None = None) -> Tensor:
    """Return a basis of K(u, X) = ∩ᵢ ker Lᵢ as the rows of ``(free directions, parameters)``.

    The rows are orthonormal in L²: ``basis @ basis.T * model.dt`` is the identity. The basis is
    dense, so the limit is 8,192 parameters; ``project`` has none.
    """
    flow = flow_of(model, x)
    if len(flow.u) > MAX_BASIS_PARAMETERS:
        raise ValueError(
            f"a basis of the kernel is limited to {MAX_BASIS_PARAMETERS} parameters, and this "
            f"control has {len(flow.u)}: use project, which needs no basis"
        )
    _, values, directions = torch.linalg.svd(flow.operator.flatten(0, 1))
    taken = int((values > rank_tolerance(values, rtol) * values[0]).sum())
    return directions[taken:] / model.dt**0.5


def project(model: ControlledODE, x: Array, delta: Array) -> Tensor:
    """Return the point of K(u, X) that is nearest in L² to ``delta``, ``(parameters,)``.

    All steps are equally long, so this is δ − Lᵀ(LLᵀ)⁺Lδ.
    """
    rows = flow_of(model, x).operator.flatten(0, 1)
    return onto_kernel(rows, control_like(model, "delta", delta))


@dataclass(frozen=True)
class UpdateCheck:
    """Whether a change δu tunes for new samples without forgetting.

    Attributes:
        learns: condition 1, that the cost of the new samples does not rise.
        keeps: condition 2, that old end-points move by o(δu), which is to say Lᵢδu = 0.
        cost_before: the summed cost of the new samples at u.
        cost_after: the same at u + δu.
        first_order_drift: the largest ‖Lᵢδu‖ of an old sample.
        drift: the largest distance that an old end-point really moves.
    """

    learns: bool
    keeps: bool
    cost_before: float
    cost_after: float
    first_order_drift: float
    drift: float

    @property
    def ok(self) -> bool:
        """Whether both conditions hold."""
        return self.learns and self.keeps


@torch.no_grad()
def check_update(
    model: ControlledODE,
    delta: Array,
    x_new: Array,
    y_new: Array,
    x_old: Array,
    *,
    rtol: float | None = None,
) -> UpdateCheck:
    """Test the two conditions for tuning without forgetting, and leave the model as it is.

    Lᵢδu counts as zero when ‖Lᵢδu‖ ≤ ``rtol``·‖Lᵢ‖‖δu‖.
    """
    new, old = flow_of(model, x_new, "x_new"), flow_of(model, x_old, "x_old")
    targets = targets_of(new, y_new, "y_new")
    change = control_like(model, "delta", delta)
    new_after, old_after = (flow.under(flow.u + change).require_finite() for flow in (new, old))
    before, after = (float((f.endpoints - targets).square().sum()) / 2 for f in (new, new_after))
    linear = (old.operator @ change).norm(dim=1)
    allowed = rank_tolerance(change, rtol) * old.operator.flatten(1).norm(dim=1) * change.norm()
    return UpdateCheck(
        learns=after <= before,
        keeps=bool((linear <= allowed).all()),
        cost_before=before,
        cost_after=after,
        first_order_drift=float(linear.max()),
        drift=float((old_after.endpoints - old.endpoints).norm(dim=1).max()),
    )
