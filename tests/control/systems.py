"""Systems whose answers are known, and a zoo with one of every kind."""

import torch

from pintune import control as ct


def rows(*columns):
    like = next(column for column in columns if isinstance(column, torch.Tensor))
    return torch.stack([column + torch.zeros_like(like) for column in columns], dim=-1)


def constant(*values):
    return lambda x: torch.tensor(values, dtype=torch.float64)


def drive(x):
    return rows(x[:, 2].cos(), x[:, 2].sin(), 0)


turn = constant(0, 0, 1)
UNICYCLE = [drive, turn]
BROCKETT = [lambda x: rows(1, 0, -x[:, 1]), lambda x: rows(0, 1, x[:, 0])]


def affine(fields, n, n_out=None, drift=None, **options):
    field = ct.ControlAffine(fields, drift)
    return ct.ControlledODE(n, n_out or n, state_dim=n, field=field, **options).double()


def linear(a, b, **options):
    n, m = b.shape
    return ct.ControlledODE(
        n, n, state_dim=n, field=lambda u, x: x @ a.T + b @ u, control_shape=m, **options
    ).double()


def exploding():
    """x' = x², which leaves every bound at t = 1 / x(0)."""
    return affine([constant(0.0)], 1, drift=lambda x: x**2, steps=30, horizon=3.0)


def filled_in_place(u, x):
    velocity = torch.zeros(x.shape, dtype=x.dtype)
    velocity[:, 0] = u[0] * x[:, 1].sin()
    velocity[:, 1] = u[1] + x[:, 0]
    return velocity


ZOO = {
    "two-layer": lambda **o: ct.ControlledODE(2, 2, state_dim=4, width=5, **o),
    "matrix": lambda **o: ct.ControlledODE(2, 3, state_dim=3, field="matrix", **o),
    "affine": lambda **o: affine(UNICYCLE, 3, 2, drift=lambda x: -0.3 * x, **o),
    "own": lambda **o: ct.ControlledODE(2, 1, 3, field=lambda u, x: (x @ u.T).sin() + u[0], **o),
    "in-place": lambda **o: ct.ControlledODE(2, 1, 2, field=filled_in_place, control_shape=2, **o),
    "sphere": lambda **o: ct.ControlledODE(2, 3, manifold=ct.Sphere(), **o),
    "SO3": lambda **o: ct.ControlledODE(3, 3, manifold=ct.SO3(), field="matrix", **o),
}


def build(name, samples=3, steps=4, **options):
    model = ZOO[name](steps=steps, **options).double()
    return model, randn(samples, model.n_in)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def moved(model, x, delta, read=lambda model, x: model(x).detach()):
    """What ``read`` gives with ``delta`` added to the control."""
    u = ct.get_control(model)
    ct.set_control(model, u + delta)
    value = read(model, x)
    ct.set_control(model, u)
    return value


def autograd_jacobian(model, x):
    parameters = list(model.parameters())
    outputs = model(x)
    gradients = [
        torch.cat([g.flatten() for g in torch.autograd.grad(value, parameters, retain_graph=True)])
        for value in outputs.flatten()
    ]
    return torch.stack(gradients).unflatten(0, outputs.shape)


def slope(sizes, errors):
    """The exponent p in error ∝ size^p, between the first and the last size."""
    sizes, errors = (torch.tensor([float(v) for v in values]).log() for values in (sizes, errors))
    return float((errors[-1] - errors[0]) / (sizes[-1] - sizes[0]))


def trained(held=4, total=7):
    """A model that has memorized the first ``held`` of some disc points."""
    model = ct.ControlledODE(2, 1, steps=5).double()
    x, y = ct.disc(total, seed=1)
    assert ct.q_folded(model, x[:held], y[:held], atol=1e-6).converged
    return model, x, y
