import copy

import pytest
import torch
from torch import nn
from torchdiffeq import odeint

from pintune import control as ct
from tests.control.systems import ZOO, affine, build, exploding, randn, slope


def reference_flow(model, x, **solver):
    state = nn.functional.pad(x, (0, model.state_dim - model.n_in))
    span = torch.tensor([0, model.dt], dtype=torch.float64)
    for u in model.control:
        state = odeint(lambda t, z, u=u: torch.tanh(z @ u.U.T + u.b) @ u.W.T, state, span, **solver)
        state = state[-1]
    return state.detach()


def with_constant_control(model, u):
    ct.set_control(model, u.repeat(model.steps))
    return model


def test_euler_agrees_with_torchdiffeq_step_for_step():
    model, x = build("two-layer")
    expected = reference_flow(model, x, method="euler")
    torch.testing.assert_close(ct.trajectory(model, x)[:, -1], expected, rtol=0, atol=1e-14)
    torch.testing.assert_close(model(x), expected[:, -2:], rtol=0, atol=1e-14)


def test_rk4_agrees_with_an_adaptive_solver():
    model, x = build("two-layer", steps=40, integrator="rk4")
    expected = reference_flow(model, x, method="dopri5", rtol=1e-12, atol=1e-12)
    torch.testing.assert_close(ct.trajectory(model, x)[:, -1], expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize(("integrator", "order"), [("euler", 1), ("rk4", 4)])
def test_integrators_have_their_order(integrator, order):
    x = torch.tensor([[0.2]], dtype=torch.float64)
    exact = 1 / (1 + 4 * torch.tensor(-2.0).double().exp())
    errors = []
    for steps in (32, 64):
        logistic = affine([lambda z: z * (1 - z)], 1, steps=steps, integrator=integrator)
        errors.append((with_constant_control(logistic, torch.tensor([2.0]))(x) - exact).abs())
    assert slope([1 / 32, 1 / 64], [e.detach() for e in errors]) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize(("integrator", "order"), [("euler", 1), ("rk4", 4)])
def test_a_flow_on_so3_tends_to_the_matrix_exponential(integrator, order):
    skew = torch.tensor([[0, -1.0, 0.5], [1, 0, -0.3], [-0.5, 0.3, 0]], dtype=torch.float64)
    spin = [lambda x: (x.view(-1, 3, 3) @ skew).flatten(1)]
    start = ct.SO3().chart(randn(1, 3))
    exact = (start.view(3, 3) @ torch.matrix_exp(skew)).flatten()
    errors = []
    for steps in (16, 32):
        model = affine(spin, 9, steps=steps, integrator=integrator, manifold=ct.SO3())
        errors.append((with_constant_control(model, torch.ones(1))(start).detach() - exact).norm())
    assert slope([1 / 16, 1 / 32], errors) > order - 0.15


def test_the_matrix_field_is_tanh_of_an_affine_map():
    model, x = build("matrix", steps=1, horizon=0.5)
    state, u = nn.functional.pad(x, (0, 1)), model.control[0]
    torch.testing.assert_close(model(x), state + 0.5 * torch.tanh(state @ u.U.T + u.b))
    assert model.fixed_endpoints


@pytest.mark.parametrize("integrator", ["euler", "rk4"])
def test_states_stay_on_the_sphere_and_on_so3_under_a_large_control(integrator):
    sphere, x = build("sphere", integrator=integrator, horizon=5.0)
    assert (ct.trajectory(sphere, x).norm(dim=2) - 1).abs().max() < 1e-14
    rotations, x = build("SO3", integrator=integrator, horizon=5.0)
    path = ct.trajectory(rotations, x).unflatten(2, (3, 3))
    assert (path.mT @ path - torch.eye(3)).abs().max() < 1e-13
    assert (path.det() - 1).abs().max() < 1e-13
    assert (path[:, -1] - path[:, 0]).abs().max() > 0.1


def test_an_embedding_replaces_the_zero_padding():
    model = ct.ControlledODE(1, 1, 2, embedding=lambda x: torch.cat([x.cos(), x.sin()], 1))
    start = ct.trajectory(model, [0.0, torch.pi / 2])[:, 0]
    torch.testing.assert_close(start, torch.eye(2))


@pytest.mark.parametrize("name", ZOO)
def test_copies_and_state_dicts_give_the_same_end_points(name):
    model, x = build(name)
    other, _ = build(name)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(x), model(x))
    assert torch.equal(copy.deepcopy(model)(x), model(x))
    assert model.float()(x).dtype == torch.float32


def test_the_buffers_of_a_field_follow_the_model():
    class Damped(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("damping", torch.eye(2))

        def forward(self, u, x):
            return u - x @ self.damping

    model = ct.ControlledODE(2, 2, 2, steps=1, field=Damped(), control_shape=2)
    twin = copy.deepcopy(model).double()
    torch.testing.assert_close(twin(randn(1, 2))[0], twin.control[0].u)
    assert model(torch.ones(1, 2)).dtype == torch.float32


def test_a_blow_up_passes_through_forward_but_is_named_by_the_analysis():
    x = torch.tensor([[-1.0], [5.0]], dtype=torch.float64)
    assert exploding()(x).isfinite().flatten().tolist() == [True, False]
    for function in (ct.trajectory, ct.endpoint_operator, ct.gramian, ct.diagnose):
        with pytest.raises(ValueError, match=r"row 1 blows up.*step \d+ of 30"):
            function(exploding(), x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be an integer"),
        ({"horizon": float("nan")}, "horizon must be a positive"),
        ({"state_dim": 2, "n_out": 3}, "must not exceed state_dim"),
        ({"state_dim": 1}, "do not fit"),
        ({"field": "relu"}, "field must be"),
        ({"integrator": "dopri5"}, "integrator must be"),
        ({"field": "matrix", "width": 3}, "width applies"),
        ({"control_shape": 3}, "control_shape applies"),
        ({"manifold": ct.SO3(), "state_dim": 4}, "has 9 coordinates"),
        ({"manifold": "sphere"}, "manifold must be"),
        ({"embedding": nn.Linear(2, 8)}, "parameters of its own"),
    ],
)
def test_a_malformed_system_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ct.ControlledODE(**{"n_in": 2, "n_out": 1, **options})


@pytest.mark.parametrize(
    "field",
    [
        lambda u, x: torch.stack([x[2].cos(), x[2].sin(), x[0]]),
        lambda u, x: x - x.mean(0),
        lambda u, x: x[:, :2],
    ],
)
def test_a_field_that_does_not_work_row_by_row_is_refused(field):
    model = ct.ControlledODE(3, 1, state_dim=3, field=field)
    with pytest.raises(ValueError, match=r"x\[:, 0\]"):
        ct.trajectory(model, randn(3, 3))


@pytest.mark.parametrize(
    "field",
    [lambda u, x: torch.tensor(x.detach().numpy() ** 2), lambda u, x: x @ torch.eye(3) @ u],
    ids=["numpy", "float32"],
)
def test_a_field_that_cannot_be_differentiated_in_the_models_dtype_is_refused(field):
    model = ct.ControlledODE(3, 1, state_dim=3, field=field).double()
    with pytest.raises(ValueError, match=r"differentiable torch operations on torch\.float64"):
        ct.endpoint_operator(model, randn(2, 3))


def test_malformed_samples_and_controls_are_named():
    model, x = build("two-layer")
    with pytest.raises(ValueError, match=r"shape \(samples, 2\)"):
        ct.trajectory(model, x.T)
    with pytest.raises(ValueError, match="row 1 of x holds NaN"):
        ct.trajectory(model, [[0, 0], [0, float("nan")]])
    with pytest.raises(ValueError, match="row 0 of x is not a point of Sphere"):
        ct.trajectory(ct.ControlledODE(3, 1, manifold=ct.Sphere()), [[1, 1, 0]])
    with pytest.raises(ValueError, match="must be a ControlledODE"):
        ct.trajectory(nn.Linear(2, 1), x)
    with pytest.raises(ValueError, match="one entry for each parameter"):
        ct.set_control(model, torch.zeros(3))
    model.control[2].b.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"control\.2\.b"):
        ct.trajectory(model, x)


def test_the_disc_is_balanced_and_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    x, y = ct.disc(4000, seed=3)
    assert torch.equal(torch.get_rng_state(), state)
    assert y.shape == (4000, 1)
    assert abs(y.mean()) < 0.05
    assert x[y[:, 0] > 0].norm(dim=1).max() < x[y[:, 0] < 0].norm(dim=1).min()
