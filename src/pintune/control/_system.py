"""A controlled system as a PyTorch module."""

from collections.abc import Callable, Sequence
from typing import cast

from torch import Tensor, nn
from torch.nn import functional

from pintune.control._checks import count, positive
from pintune.control._fields import (
    ControlAffine,
    Field,
    MatrixField,
    StepControl,
    TwoLayerField,
    UserField,
)
from pintune.control._integrators import INTEGRATORS
from pintune.control._manifolds import Manifold


class ControlledODE(nn.Module):
    """The map x ↦ R(φ_T(u, E(x))), where φ is the flow of x' = f(u(t), x).

    The control u is constant on each of ``steps`` equal parts of [0, T]. It is all that the
    module has for parameters: ``control.3.U`` is the matrix U on the fourth step.

    Args:
        n_in: the size n of an input.
        n_out: the size n_o of an output. The readout R takes the last ``n_out`` coordinates of
            the state. With ``n_out == state_dim`` the end-points are fixed; with fewer they are
            partially constrained.
        state_dim: the size n̄ of the state. By default ``max(8, n_in + n_out)``, or the manifold's.
        steps: the number N of time steps.
        horizon: the final time T.
        field: ``"two-layer"`` for W tanh(Ux + b), ``"matrix"`` for tanh(Ux + b), a
            ``ControlAffine``, or your own ``f(u, x)``. That takes one step's control and states
            ``(samples, state_dim)``, treats each row alone, and returns the same shape.
        integrator: ``"euler"`` or ``"rk4"``.
        width: the number of rows of U in the two-layer field. By default ``state_dim``.
        control_shape: the shape of ``u`` in your own field. By default ``(state_dim, state_dim)``.
        embedding: the map E, from ``(samples, n_in)`` to ``(samples, state_dim)``. By default it
            appends zeros. On a manifold, inputs of size ``state_dim`` are its points, and inputs
            no larger than its dimension go through its chart.
        manifold: where the state lives, such as ``Sphere()`` or ``SO3()``. The field is projected
            on its tangent spaces and each step is retracted onto it.
    """

    def __init__(
        self,
        n_in: int,
        n_out: int,
        state_dim: int | None = None,
        steps: int = 10,
        *,
        horizon: float = 1.0,
        field: str | ControlAffine | Callable[[Tensor, Tensor], Tensor] = "two-layer",
        integrator: str = "euler",
        width: int | None = None,
        control_shape: int | Sequence[int] | None = None,
        embedding: Callable[[Tensor], Tensor] | None = None,
        manifold: Manifold | None = None,
    ) -> None:
        super().__init__()
        self.n_in, self.n_out = count("n_in", n_in), count("n_out", n_out)
        self.steps = count("steps", steps)
        if integrator not in INTEGRATORS:
            raise ValueError(f"integrator must be 'euler' or 'rk4', not {integrator!r}")
        if manifold is not None and not isinstance(manifold, Manifold):
            raise ValueError(f"manifold must be one such as Sphere() or SO3(), not {manifold!r}")
        if state_dim is None:
            state_dim = max(8, n_in + n_out) if manifold is None else manifold.state_dim
        self.state_dim = count("state_dim", state_dim)
        self.horizon = positive("horizon", horizon)
        self.integrator = integrator
        self.manifold = manifold
        self.embedding = _without_parameters("embedding", embedding)
        self._check_sizes()
        self.field = _choose_field(field, self.state_dim, width, control_shape)
        if isinstance(field, nn.Module):
            self.field_module = field  # so that its buffers follow .to() and .double()
        self.control = nn.ModuleList(
            _Step(self.field.initial_control(self.state_dim)) for _ in range(self.steps)
        )

    @property
    def dt(self) -> float:
        """The length Δt = T / N of a time step."""
        return self.horizon / self.steps

    @property
    def fixed_endpoints(self) -> bool:
        """Whether the readout is the whole state."""
        return self.n_out == self.state_dim

    def forward(self, x: Tensor) -> Tensor:
        """Map inputs ``(samples, n_in)`` to end-points ``(samples, n_out)``.

        A flow that blows up gives values that are not finite, so that a search can step back.
        """
        state = self.embed(x)
        for u in self._controls():
            state = self._advance(u, state)
        return self.readout(state)

    def embed(self, x: Tensor) -> Tensor:
        """Return E(x), ``(samples, state_dim)``, in the dtype of the control."""
        if not isinstance(x, Tensor):
            raise ValueError(f"x must be a tensor, not {type(x).__name__}")
        if x.ndim == 0 or x.shape[-1] != self.n_in:
            raise ValueError(f"x must have shape (samples, {self.n_in}), not {tuple(x.shape)}")
        x = x.to(next(self.control.parameters()).dtype)
        if self.embedding is not None:
            state = self.embedding(x)
            if state.shape != (*x.shape[:-1], self.state_dim):
                raise ValueError(
                    f"the embedding must return shape (samples, {self.state_dim}), "
                    f"not {tuple(state.shape)}"
                )
            return state
        if self.manifold is not None and self.n_in < self.state_dim:
            return self.manifold.chart(functional.pad(x, (0, self.manifold.dim - self.n_in)))
        return functional.pad(x, (0, self.state_dim - self.n_in))

    def readout(self, state: Tensor) -> Tensor:
        """Return R(state) = [0 I] state: its last ``n_out`` coordinates."""
        return state[..., -self.n_out :]

    def extra_repr(self) -> str:
        return (
            f"n_in={self.n_in}, n_out={self.n_out}, state_dim={self.state_dim}, "
            f"steps={self.steps}, horizon={self.horizon}, field={type(self.field).__name__}, "
            f"integrator={self.integrator!r}, manifold={self.manifold}"
        )

    def _controls(self) -> list[StepControl]:
        # Attribute access on modules would cost as much as the arithmetic of a small system.
        controls = [tuple(step._parameters.values()) for step in self.control]
        return cast(list[StepControl], controls)

    def _velocity(self, u: StepControl, state: Tensor) -> Tensor:
        velocity = self.field(u, state)
        return velocity if self.manifold is None else self.manifold.tangent(state, velocity)

    def _advance(self, u: StepControl, state: Tensor) -> Tensor:
        state = INTEGRATORS[self.integrator](self._velocity, u, state, self.dt)
        return state if self.manifold is None else self.manifold.retract(state)

    def _check_sizes(self) -> None:
        if self.manifold is not None and self.state_dim != self.manifold.state_dim:
            raise ValueError(
                f"state_dim is {self.state_dim}, but a point of {self.manifold} has "
                f"{self.manifold.state_dim} coordinates"
            )
        if self.n_out > self.state_dim:
            raise ValueError(f"n_out ({self.n_out}) must not exceed state_dim ({self.state_dim})")
        room = self.state_dim if self.manifold is None else self.manifold.dim
        if self.embedding is None and self.n_in > room and self.n_in != self.state_dim:
            raise ValueError(
                f"inputs of size n_in={self.n_in} do not fit a state space of dimension {room}: "
                "raise state_dim or pass an embedding"
            )


class _Step(nn.Module):
    """The control on one time step."""

    def __init__(self, values: dict[str, Tensor]) -> None:
        super().__init__()
        for name, value in values.items():
            self.register_parameter(name, nn.Parameter(value))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}: {tuple(p.shape)}" for name, p in self.named_parameters())


def _choose_field(
    field: str | ControlAffine | Callable[[Tensor, Tensor], Tensor],
    state_dim: int,
    width: int | None,
    shape: int | Sequence[int] | None,
) -> Field:
    if width is not None and field != "two-layer":
        raise ValueError("width applies to field='two-layer' only")
    if shape is not None and isinstance(field, str | ControlAffine):
        raise ValueError("control_shape applies to your own f(u, x) only")
    if field == "two-layer":
        return TwoLayerField(state_dim if width is None else count("width", width))
    if field == "matrix":
        return MatrixField()
    if isinstance(field, ControlAffine):
        for part in (*field.fields, field.drift):
            _without_parameters("field", part)
        return field
    if not callable(field):
        raise ValueError(
            "field must be 'two-layer', 'matrix', a ControlAffine or a function f(u, x), "
            f"not {field!r}"
        )
    _without_parameters("field", field)
    if shape is None:
        shape = (state_dim, state_dim)
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    return UserField(field, tuple(count("control_shape", size) for size in sizes))


def _without_parameters(name: str, function: Callable | None) -> Callable | None:
    if function is not None and not callable(function):
        raise ValueError(f"{name} must be a function, not {function!r}")
    if isinstance(function, nn.Module) and list(function.parameters()):
        raise ValueError(
            f"the {name} has parameters of its own, but only the control may be trainable: "
            "make them buffers"
        )
    return function
