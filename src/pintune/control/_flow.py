"""The flow of a batch of states under a given control, and its derivatives step by step."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pintune.control._checks import first
from pintune.control._controls import by_step
from pintune.control._fields import StepControl, TanhField
from pintune.control._integrators import ADJOINTS, Velocity
from pintune.control._system import ControlledODE


class Flow:
    """The trajectories from ``start`` under the control vector ``u``.

    The model lends its structure only. Methods try controls this way and write the last one into
    the model, so a failure or an interruption leaves nothing to undo.
    """

    def __init__(self, model: ControlledODE, u: Tensor, start: Tensor) -> None:
        self.model = model
        self.u = u
        self.controls = by_step(model, u)
        self.states = [start]
        for control in self.controls:
            self.states.append(model._advance(control, self.states[-1]))
        self.endpoints = model.readout(self.states[-1])

    def under(self, u: Tensor) -> "Flow":
        """Return the flow of the same samples under another control."""
        return Flow(self.model, u, self.states[0])

    def detach(self) -> "Flow":
        """Return this flow without its autograd graph."""
        flow = copy.copy(self)
        flow.u, flow.endpoints = self.u.detach(), self.endpoints.detach()
        flow.controls = by_step(self.model, flow.u)
        flow.states = [state.detach() for state in self.states]
        return flow

    @property
    def finite(self) -> bool:
        # Each step adds to the state, so a coordinate that is once not finite stays so.
        return bool(self.states[-1].isfinite().all())

    def require_finite(self) -> "Flow":
        if self.finite:
            return self
        step = next(k for k, state in enumerate(self.states) if not state.isfinite().all())
        row = first(~self.states[step].isfinite().all(1))
        raise ValueError(
            f"the flow of row {row} blows up: its state is not finite after step {step} of "
            f"{self.model.steps} (t = {step * self.model.dt:g}). Try a shorter horizon, more "
            "steps, a smaller control or a bounded field"
        )

    def identity(self) -> Tensor:
        """Return one identity matrix for each sample, ``(samples, n̄, n̄)``."""
        start = self.states[0]
        eye = torch.eye(start.shape[1], dtype=start.dtype, device=start.device)
        return eye.expand(len(start), -1, -1)

    def pull_back_step(self, k: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``rows`` times ∂x_(k+1)/∂x_k, and times ∂x_(k+1)/∂u_k."""
        model, u, state = self.model, self.controls[k], self.states[k]
        if isinstance(model.field, TanhField) and model.manifold is None:
            return ADJOINTS[model.integrator](model.field, u, state, model.dt, rows)
        return pull_back(model._advance, u, state, rows)

    def sweep(self, rows: Tensor) -> Tensor:
        """Return ``rows`` times ∂x_N/∂u, ``(samples, r, parameters)``, in one backward sweep."""
        blocks = []
        for k in reversed(range(self.model.steps)):
            rows, block = self.pull_back_step(k, rows)
            blocks.append(block)
        operator = torch.cat(blocks[::-1], dim=2)
        # A sum is finite only if every term is, and is far cheaper than testing each.
        if (row := first(~operator.detach().sum((1, 2)).isfinite())) is not None:
            raise ValueError(
                f"the derivative of the flow of row {row} is not finite: the flow is about to "
                "blow up, or the field is not differentiable on that trajectory"
            )
        return operator

    @cached_property
    def operator(self) -> Tensor:
        """The end-point operator L, ``(samples, n_out, parameters)``."""
        return self.sweep(self.identity()[:, -self.model.n_out :])


def pull_back(f: Velocity, u: StepControl, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``rows @ ∂f/∂x`` and ``rows @ ∂f/∂u`` for each sample, whatever f is."""

    def one_sample(state: Tensor, covectors: Tensor) -> tuple[Tensor, Tensor]:
        transpose = torch.func.vjp(lambda u, x: f(u, x[None])[0], tuple(u), state)[1]
        by_control, by_state = torch.func.vmap(transpose)(covectors)
        return by_state, torch.cat([part.flatten(1) for part in by_control], dim=1)

    return map_rows(one_sample, x, rows)


def map_rows(function: Callable[..., Any], *arguments: Tensor) -> Any:
    """Apply ``function`` along the first axis, and stack the tuples of tensors that it returns."""
    try:
        return torch.func.vmap(function)(*arguments)
    except RuntimeError:
        # vmap refuses a field that branches on a value or fills a new tensor in place.
        results = [function(*row) for row in zip(*arguments, strict=True)]
        return tuple(torch.stack(column) for column in zip(*results, strict=True))
