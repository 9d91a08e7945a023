"""The control as one vector, in the order of ``model.parameters()``."""

import torch
from torch import Tensor

from pintune.control._checks import Array, first, tensor
from pintune.control._fields import StepControl
from pintune.control._system import ControlledODE


def get_control(model: ControlledODE) -> Tensor:
    """Return a copy of the control u as a vector ``(parameters,)``, step after step."""
    return tracked_control(model).detach()


def set_control(model: ControlledODE, u: Array) -> None:
    """Copy a vector ``(parameters,)`` into the model's control."""
    vector = control_like(model, "u", u)
    sizes = [parameter.numel() for parameter in model.parameters()]
    with torch.no_grad():
        for parameter, values in zip(model.parameters(), vector.split(sizes), strict=True):
            parameter.copy_(values.view_as(parameter))


def control_norm(model: ControlledODE) -> float:
    """Return the L² norm of the control, (∫‖u‖² dt)^½."""
    return l2_norm(model, get_control(model))


def l2_norm(model: ControlledODE, u: Tensor) -> float:
    return float(u.norm()) * model.dt**0.5


def tracked_control(model: ControlledODE) -> Tensor:
    """Return the control as a vector through which gradients reach the parameters."""
    if not isinstance(model, ControlledODE):
        raise ValueError(
            f"model must be a ControlledODE, not {type(model).__name__}; "
            "pintune.tune takes any module"
        )
    return torch.cat([parameter.flatten() for parameter in model.parameters()])


def control_to_change(model: ControlledODE) -> Tensor:
    """Return the control for a method that will overwrite all of it."""
    u = get_control(model)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            raise ValueError(
                f"{name} is frozen, but this method changes the whole control; "
                "pintune.tune can change a part of it"
            )
    return u


def control_like(model: ControlledODE, name: str, value: Array) -> Tensor:
    """Check a vector that stands for a control, or for a change of one."""
    u = get_control(model)
    vector = tensor(name, value).to(u)
    if vector.shape != u.shape:
        raise ValueError(
            f"{name} must have shape {tuple(u.shape)}, one entry for each parameter, "
            f"not {tuple(vector.shape)}"
        )
    if (entry := first(~vector.isfinite())) is not None:
        raise ValueError(f"entry {entry} of {name} is NaN or infinite")
    return vector


def by_step(model: ControlledODE, u: Tensor) -> list[StepControl]:
    """View a vector as the control of each time step. It may hold any number of steps."""
    shapes = [parameter.shape for parameter in model.control[0].parameters()]
    sizes = [shape.numel() for shape in shapes]
    columns = u.view(-1, sum(sizes)).split(sizes, dim=1)
    parts = [c.view(len(c), *shape).unbind() for c, shape in zip(columns, shapes, strict=True)]
    return list(zip(*parts, strict=True))
