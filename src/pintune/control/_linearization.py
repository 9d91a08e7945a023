"""The system linearised along each sample's trajectory.

Everything here is the exact derivative of the discrete flow that the model computes. It tends to
the continuous-time formula in its docstring at the order of the integrator.
"""

import torch
from torch import Tensor

from pintune.control._checks import Array, count
from pintune.control._controls import control_like
from pintune.control._flow import Flow, pull_back
from pintune.control._samples import flow_of
from pintune.control._subspaces import rank
from pintune.control._system import ControlledODE


def linearize(model: ControlledODE, x: Array) -> tuple[Tensor, Tensor]:
    """Return A = ∂f/∂x and B = ∂f/∂u along each trajectory, at the start of each step.

    Their shapes are ``(samples, steps, n̄, n̄)`` and ``(samples, steps, n̄, m)``, where m is the
    number of parameters of one step.
    """
    flow = flow_of(model, x)
    pairs = [
        pull_back(model._velocity, u, state, flow.identity())
        for u, state in zip(flow.controls, flow.states[:-1], strict=True)
    ]
    by_state, by_control = zip(*pairs, strict=True)
    return torch.stack(by_state, dim=1), torch.stack(by_control, dim=1)


def transition_matrix(
    model: ControlledODE, x: Array, *, start: int = 0, stop: int | None = None
) -> Tensor:
    """Return Φ(t, τ), which solves ∂Φ/∂t = A(t)Φ with Φ(τ, τ) = I, as ``(samples, n̄, n̄)``.

    The times are counted in steps: τ = ``start``·Δt, and t = ``stop``·Δt, by default T.
    """
    flow = flow_of(model, x)
    stop = model.steps if stop is None else count("stop", stop, 0, model.steps)
    transition = flow.identity().clone()
    for k in reversed(range(count("start", start, 0, stop), stop)):
        transition = flow.pull_back_step(k, transition)[0]
    return transition


def variation(model: ControlledODE, x: Array, delta: Array) -> Tensor:
    """Return δφ_t = ∫₀ᵗ Φ(t, τ)B(τ)δu(τ) dτ, as ``(samples, steps + 1, n̄)``.

    It is the first-order change of ``trajectory`` when ``delta``, ``(parameters,)``, is added to
    the control.
    """
    flow = flow_of(model, x)
    changes = [torch.zeros_like(flow.states[0])]
    for k, du in enumerate(control_like(model, "delta", delta).reshape(model.steps, -1)):
        by_state, by_control = flow.pull_back_step(k, flow.identity())
        changes.append((by_state @ changes[-1].unsqueeze(2)).squeeze(2) + by_control @ du)
    return torch.stack(changes, dim=1)


def endpoint_operator(model: ControlledODE, x: Array) -> Tensor:
    """Return Lᵢ: δu ↦ C∫₀ᵀ Φ(T, τ)B(τ)δu(τ) dτ, as ``(samples, n_out, parameters)``.

    Columns are in the order of ``model.parameters()``. One backward sweep carries CΦ(T, t_k)
    from T to 0, and each step on the way gives its block CΦ(T, t_(k+1))B_k Δt.
    """
    return flow_of(model, x).operator


def gramian(model: ControlledODE, x: Array) -> Tensor:
    """Return the controllability Gramian ∫₀ᵀ Φ(T, τ)BBᵀΦ(T, τ)ᵀ dτ, as ``(samples, n̄, n̄)``.

    It is that of controls which are constant on each step, so its error is O(Δt²) with RK4.
    """
    flow = flow_of(model, x)
    reach = flow.sweep(flow.identity())
    return reach @ reach.mT / model.dt


def is_linearly_controllable(
    model: ControlledODE, x: Array, *, rtol: float | None = None
) -> Tensor:
    """Test each sample for the linearized controllability property, as booleans ``(samples,)``.

    It holds where the Gramian's rank is the dimension of the state space, or of the manifold.
    The rank is taken from the Gramian's square root, whose singular values below ``rtol`` times
    the largest count as zero.
    """
    return controllable(flow_of(model, x), rtol)


def controllable(flow: Flow, rtol: float | None) -> Tensor:
    return rank(flow.sweep(flow.identity()), rtol) >= dimension(flow.model)


def dimension(model: ControlledODE) -> int:
    """Return the dimension of the state space."""
    return model.state_dim if model.manifold is None else model.manifold.dim


def output_dimension(model: ControlledODE) -> int:
    """Return the largest number of directions in which one end-point can move."""
    if model.manifold is None:
        return model.n_out
    # Coordinates of a manifold can depend on each other, as a row of a rotation does. The rank
    # of the readout on the tangent space of a generic point counts the independent ones.
    like = next(model.parameters())
    generic = torch.linspace(0.3, 0.8, model.manifold.dim).to(like).expand(model.state_dim, -1)
    axes = torch.eye(model.state_dim).to(like)
    return int(rank(model.readout(model.manifold.tangent(model.manifold.chart(generic), axes))))
