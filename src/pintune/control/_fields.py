"""The right-hand sides f(u, x) of a controlled system."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

VectorField = Callable[[Tensor], Tensor]
"""g(x), from states ``(samples, n)`` to velocities ``(samples, n)``."""

StepControl = Sequence[Tensor]
"""The value of the control on one time step, in the order of ``Field.initial_control``."""

INITIAL_SCALE = 0.1
BATCH_ADVICE = "states come as rows, so the first coordinate is x[:, 0]"


class Field(ABC):
    @abstractmethod
    def initial_control(self, state_dim: int) -> dict[str, Tensor]:
        """Draw the control of one time step. It is random because L can vanish at zero."""

    @abstractmethod
    def __call__(self, u: StepControl, x: Tensor) -> Tensor:
        """Return f(u, x) for states ``(samples, n)``."""

    def reverse(self, u: StepControl) -> StepControl:
        """Return the control most likely to give the field −f(u, ·), if any control does."""
        return [-part for part in u]


class TanhField(Field):
    """A ready field, whose derivatives have a closed form."""

    @abstractmethod
    def pull_back(self, u: StepControl, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``rows @ ∂f/∂x`` and ``rows @ ∂f/∂u`` for ``rows`` of shape (samples, r, n)."""


class MatrixField(TanhField):
    """f = tanh(Ux + b)."""

    def initial_control(self, state_dim: int) -> dict[str, Tensor]:
        return _layer(state_dim, state_dim)

    def __call__(self, u: StepControl, x: Tensor) -> Tensor:
        return torch.tanh(functional.linear(x, u[0], u[1]))

    def pull_back(self, u: StepControl, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        inner = rows * (1 - self(u, x).square()).unsqueeze(1)
        return inner @ u[0], torch.cat([_outer(inner, x), inner], dim=2)


class TwoLayerField(TanhField):
    """f = W tanh(Ux + b)."""

    def __init__(self, width: int) -> None:
        self.width = width

    def initial_control(self, state_dim: int) -> dict[str, Tensor]:
        outer = torch.randn(state_dim, self.width) / self.width**0.5
        return {**_layer(self.width, state_dim), "W": outer}

    def __call__(self, u: StepControl, x: Tensor) -> Tensor:
        return functional.linear(torch.tanh(functional.linear(x, u[0], u[1])), u[2])

    def reverse(self, u: StepControl) -> StepControl:
        return u[0], u[1], -u[2]

    def pull_back(self, u: StepControl, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        hidden = torch.tanh(functional.linear(x, u[0], u[1]))
        inner = (rows @ u[2]) * (1 - hidden.square()).unsqueeze(1)
        return inner @ u[0], torch.cat([_outer(inner, x), inner, _outer(rows, hidden)], dim=2)


class ControlAffine(Field):
    """The field f(u, x) = drift(x) + Σ_k u_k g_k(x), for ``ControlledODE(field=...)``.

    Args:
        fields: the g_k. Each maps states ``(samples, n)`` to velocities ``(samples, n)``.
        drift: the field that acts whatever the control is. None by default.
    """

    def __init__(self, fields: Sequence[VectorField], drift: VectorField | None = None) -> None:
        if callable(fields) or not fields or not all(map(callable, fields)):
            raise ValueError("fields must be a list of one or more functions g(x)")
        if drift is not None and not callable(drift):
            raise ValueError("drift must be a function g(x), or None")
        self.fields = tuple(fields)
        self.drift = drift

    def initial_control(self, state_dim: int) -> dict[str, Tensor]:
        return {"u": INITIAL_SCALE * torch.randn(len(self.fields))}

    def __call__(self, u: StepControl, x: Tensor) -> Tensor:
        velocity = torch.stack([velocities(g, x) for g in self.fields], dim=-1) @ u[0]
        return velocity if self.drift is None else velocity + velocities(self.drift, x)


class UserField(Field):
    def __init__(self, f: Callable[[Tensor, Tensor], Tensor], shape: tuple[int, ...]) -> None:
        self.f = f
        self.shape = shape

    def initial_control(self, state_dim: int) -> dict[str, Tensor]:
        return {"u": INITIAL_SCALE * torch.randn(self.shape)}

    def __call__(self, u: StepControl, x: Tensor) -> Tensor:
        return velocities(lambda states: self.f(u[0], states), x)


def velocities(g: VectorField, x: Tensor) -> Tensor:
    """Call a user's field. A constant one may return a single vector ``(n,)``."""
    try:
        value = g(x)
    except IndexError as error:
        raise ValueError(f"a field failed on states {tuple(x.shape)}: {BATCH_ADVICE}") from error
    if not isinstance(value, Tensor) or value.shape not in (x.shape, x.shape[-1:]):
        got = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(
            f"a field must return a tensor with the shape of its states, {tuple(x.shape)}, "
            f"not {got}: {BATCH_ADVICE}"
        )
    return value.to(x).expand_as(x)


def _layer(n_out: int, n_in: int) -> dict[str, Tensor]:
    return {"U": torch.randn(n_out, n_in) / n_in**0.5, "b": 0.5 * torch.randn(n_out)}


def _outer(rows: Tensor, inputs: Tensor) -> Tensor:
    return (rows.unsqueeze(3) * inputs[:, None, None, :]).flatten(2)
