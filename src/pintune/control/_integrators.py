"""One step of an explicit integrator, with the control held constant."""

from collections.abc import Callable

from torch import Tensor

from pintune.control._fields import StepControl

Velocity = Callable[[StepControl, Tensor], Tensor]


def euler(f: Velocity, u: StepControl, x: Tensor, dt: float) -> Tensor:
    return x.add(f(u, x), alpha=dt)


def rk4(f: Velocity, u: StepControl, x: Tensor, dt: float) -> Tensor:
    k1 = f(u, x)
    k2 = f(u, x.add(k1, alpha=dt / 2))
    k3 = f(u, x.add(k2, alpha=dt / 2))
    k4 = f(u, x.add(k3, alpha=dt))
    return x.add((k1 + k4).add(k2 + k3, alpha=2), alpha=dt / 6)


INTEGRATORS = {"euler": euler, "rk4": rk4}
