"""Start a flow from the user's samples, refusing those that no control could memorize."""

import torch
from torch import Tensor

from pintune._tune.result import ConflictError
from pintune.control._checks import Array, first, first_twin, matrix
from pintune.control._controls import get_control
from pintune.control._fields import BATCH_ADVICE, TanhField
from pintune.control._flow import Flow
from pintune.control._system import ControlledODE

# Wide enough for points that were normalised in float32.
OFF_MANIFOLD = 1e-5


@torch.no_grad()
def initial_states(model: ControlledODE, x: Array, name: str = "x") -> Tensor:
    """Return E(x), checked."""
    u = get_control(model)
    if u.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"the control must be float32 or float64, not {u.dtype}")
    if not u.isfinite().all():
        culprit = next(n for n, p in model.named_parameters() if not p.isfinite().all())
        raise ValueError(f"the control holds NaN or infinity, in {culprit}")
    start = model.embed(matrix(name, x, model.n_in, u))
    if (row := first(~start.isfinite().all(1))) is not None:
        raise ValueError(f"the embedding of row {row} of {name} is not finite")
    _require_on_manifold(model, name, start)
    if not isinstance(model.field, TanhField):
        _probe_field(model, start)
    return start


@torch.no_grad()
def flow_of(model: ControlledODE, x: Array, name: str = "x") -> Flow:
    """Return the flow of the inputs under the model's control, checked."""
    start = initial_states(model, x, name)
    return Flow(model, get_control(model), start).require_finite()


def targets_of(flow: Flow, y: Array, name: str = "y") -> Tensor:
    targets = matrix(name, y, flow.model.n_out, flow.u)
    if len(targets) != len(flow.endpoints):
        raise ValueError(f"there are {len(flow.endpoints)} inputs, but {name} has {len(targets)}")
    return targets


def training_set(model: ControlledODE, x: Array, y: Array) -> tuple[Flow, Tensor]:
    """Return the flow and the targets of samples that are to be memorized."""
    flow = flow_of(model, x)
    targets = targets_of(flow, y)
    same_input = first_twin(flow.states[0])
    if (row := first((targets != targets[same_input]).any(1))) is not None:
        raise ConflictError(
            f"rows {int(same_input[row])} and {row} have the same input but different targets, "
            "and one state has only one trajectory"
        )
    if model.fixed_endpoints:
        _require_on_manifold(model, "y", targets)
        same_target = first_twin(targets)
        if (row := first(same_input != same_input[same_target])) is not None:
            raise ConflictError(
                f"rows {int(same_target[row])} and {row} have different inputs but the same "
                "target. With fixed end-points that is impossible, as a flow is invertible: "
                "make state_dim larger than n_out"
            )
    return flow, targets


def _require_on_manifold(model: ControlledODE, name: str, points: Tensor) -> None:
    if model.manifold is not None:
        distance = (model.manifold.retract(points) - points).norm(dim=1)
        if (row := first(~(distance <= OFF_MANIFOLD))) is not None:
            raise ValueError(f"row {row} of {name} is not a point of {model.manifold}")


def _probe_field(model: ControlledODE, start: Tensor) -> None:
    """Refuse a user's field that has no derivatives, or whose derivatives here would be wrong."""
    u = model._controls()[0]
    try:
        together = model.field(u, start)[-1:]
        alone = torch.func.vjp(model.field, tuple(part.detach() for part in u), start[-1:])[0]
    except RuntimeError as error:
        raise ValueError(
            f"the field must be differentiable torch operations on {start.dtype} tensors on "
            f"{start.device}, but it failed: {error}"
        ) from error
    if (together - alone).norm() > 1e-3 * (1 + together.norm()):
        raise ValueError(f"the field gives a state another velocity in a batch: {BATCH_ADVICE}")
