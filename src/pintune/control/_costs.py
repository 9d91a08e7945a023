"""Trajectories, and how far their end-points are from the targets."""

import torch
from torch import Tensor

from pintune.control._checks import Array, positive
from pintune.control._controls import tracked_control
from pintune.control._samples import flow_of, targets_of
from pintune.control._system import ControlledODE


def trajectory(model: ControlledODE, x: Array) -> Tensor:
    """Return φ_t(u, E(x)) at t = 0, Δt, …, T, as ``(samples, steps + 1, state_dim)``."""
    return torch.stack(flow_of(model, x).states, dim=1)


def memorizes(model: ControlledODE, x: Array, y: Array, atol: float = 1e-4) -> bool:
    """Say whether ‖R(φ_T(u, E(xⁱ))) − yⁱ‖ ≤ ``atol`` for every sample."""
    flow = flow_of(model, x)
    errors = (flow.endpoints - targets_of(flow, y)).norm(dim=1)
    return bool(errors.max() <= positive("atol", atol, or_zero=True))


def sample_cost(model: ControlledODE, x: Array, y: Array) -> Tensor:
    """Return Jⁱ(u) = ½‖Cφ_T(u, xⁱ) − yⁱ‖², ``(samples,)``, differentiable in the control."""
    flow = flow_of(model, x)
    residual = flow.under(tracked_control(model)).endpoints - targets_of(flow, y)
    return residual.square().sum(1) / 2


def ensemble_cost(model: ControlledODE, x: Array, y: Array, weight: float = 0.0) -> Tensor:
    """Return J(u) = Σᵢ‖Cφ_T(u, xⁱ) − yⁱ‖² + λ∫‖u‖² dt, differentiable. ``weight`` is λ."""
    weight = positive("weight", weight, or_zero=True)
    energy = tracked_control(model).square().sum() * model.dt
    return 2 * sample_cost(model, x, y).sum() + weight * energy


def cost_gradient(model: ControlledODE, x: Array, y: Array) -> Tensor:
    """Return ∇Jⁱ = Lᵢᵀ(Cφ_T − yⁱ) / Δt, ``(samples, parameters)``.

    This is the gradient in the L² inner product of controls. Autograd's is Δt times it.
    """
    flow = flow_of(model, x)
    residual = flow.endpoints - targets_of(flow, y)
    return flow.sweep(residual.unsqueeze(1) @ flow.identity()[:, -model.n_out :])[:, 0] / model.dt
