"""One step of an explicit integrator with the control held constant, and its adjoint.

An adjoint takes ``rows`` of shape (samples, r, n) and multiplies them by the step's derivatives
with respect to the state and to the control.
"""

from collections.abc import Callable

from torch import Tensor

from pintune.control._fields import StepControl, TanhField

Velocity = Callable[[StepControl, Tensor], Tensor]


def euler(f: Velocity, u: StepControl, x: Tensor, dt: float) -> Tensor:
    return x.add(f(u, x), alpha=dt)


def euler_adjoint(
    f: TanhField, u: StepControl, x: Tensor, dt: float, rows: Tensor
) -> tuple[Tensor, Tensor]:
    by_state, by_control = f.pull_back(u, x, dt * rows)
    return rows + by_state, by_control


def rk4(f: Velocity, u: StepControl, x: Tensor, dt: float) -> Tensor:
    k1 = f(u, x)
    k2 = f(u, x.add(k1, alpha=dt / 2))
    k3 = f(u, x.add(k2, alpha=dt / 2))
    k4 = f(u, x.add(k3, alpha=dt))
    return x.add((k1 + k4).add(k2 + k3, alpha=2), alpha=dt / 6)


def rk4_adjoint(
    f: TanhField, u: StepControl, x: Tensor, dt: float, rows: Tensor
) -> tuple[Tensor, Tensor]:
    x2 = x.add(f(u, x), alpha=dt / 2)
    x3 = x.add(f(u, x2), alpha=dt / 2)
    x4 = x.add(f(u, x3), alpha=dt)
    a4, b4 = f.pull_back(u, x4, dt / 6 * rows)
    a3, b3 = f.pull_back(u, x3, dt / 3 * rows + dt * a4)
    a2, b2 = f.pull_back(u, x2, dt / 3 * rows + dt / 2 * a3)
    a1, b1 = f.pull_back(u, x, dt / 6 * rows + dt / 2 * a2)
    return rows + a1 + a2 + a3 + a4, b1 + b2 + b3 + b4


INTEGRATORS = {"euler": euler, "rk4": rk4}
ADJOINTS = {"euler": euler_adjoint, "rk4": rk4_adjoint}
