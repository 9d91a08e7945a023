import control as python_control
import numpy as np
import pytest
import torch
from scipy.linalg import expm, solve_continuous_lyapunov

from pintune import control as ct
from tests.control.systems import (
    UNICYCLE,
    ZOO,
    affine,
    autograd_jacobian,
    build,
    linear,
    moved,
    randn,
    slope,
)


@pytest.mark.parametrize("integrator", ["euler", "rk4"])
@pytest.mark.parametrize("name", ZOO)
def test_the_endpoint_operator_equals_autograds_jacobian(name, integrator):
    model, x = build(name, integrator=integrator)
    expected = autograd_jacobian(model, x)
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(ct.endpoint_operator(model, x), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", ["two-layer", "affine"])
def test_the_endpoint_operator_needs_no_gradient_mode(name):
    model, x = build(name)
    expected = autograd_jacobian(model, x)
    with torch.no_grad():
        torch.testing.assert_close(ct.endpoint_operator(model.requires_grad_(False), x), expected)


def test_a_and_b_of_a_linear_system_are_its_matrices():
    a, b = randn(3, 3), randn(3, 2)
    found_a, found_b = ct.linearize(linear(a, b, steps=4), randn(2, 3))
    torch.testing.assert_close(found_a, a.expand(2, 4, 3, 3))
    torch.testing.assert_close(found_b, b.expand(2, 4, 3, 2))


def test_the_transition_matrix_of_a_linear_system_is_the_matrix_exponential():
    a, x = randn(3, 3), randn(1, 3)
    model = linear(a, randn(3, 1), steps=100, integrator="rk4")
    np.testing.assert_allclose(ct.transition_matrix(model, x)[0], expm(a.numpy()), atol=1e-7)
    part = ct.transition_matrix(model, x, start=20, stop=50)[0]
    np.testing.assert_allclose(part, expm(0.3 * a.numpy()), atol=1e-7)


def test_transition_matrices_are_the_flows_jacobian_and_compose_in_order():
    model, x = ct.ControlledODE(3, 3, state_dim=3, steps=5).double(), randn(1, 3)
    whole = ct.transition_matrix(model, x)
    torch.testing.assert_close(whole[0], torch.autograd.functional.jacobian(model, x)[0, :, 0])
    late, early = ct.transition_matrix(model, x, start=2), ct.transition_matrix(model, x, stop=2)
    torch.testing.assert_close(late @ early, whole)
    assert torch.equal(ct.transition_matrix(model, x, start=5)[0], torch.eye(3).double())
    with pytest.raises(ValueError, match="start must be an integer from 0 to 2"):
        ct.transition_matrix(model, x, start=3, stop=2)


@pytest.mark.parametrize("name", ["two-layer", "affine", "SO3"])
def test_the_variation_leaves_a_second_order_remainder(name):
    model, x = build(name)
    delta = randn(len(ct.get_control(model)))
    path, change = ct.trajectory(model, x), ct.variation(model, x, delta)
    sizes = [1e-3, 1e-5]
    rest = [(moved(model, x, s * delta, ct.trajectory) - path - s * change).norm() for s in sizes]
    assert slope(sizes, rest) == pytest.approx(2, abs=0.02)


def test_the_gramian_of_a_linear_system_solves_its_lyapunov_equation():
    a, b = randn(3, 3) - torch.eye(3), randn(3, 2)
    found = ct.gramian(linear(a, b, steps=100, integrator="rk4"), randn(1, 3))[0]
    end, source = expm(a.numpy()), (b @ b.T).numpy()
    expected = solve_continuous_lyapunov(a.numpy(), end @ source @ end.T - source)
    np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("reachable", [1, 2, 3, 4])
def test_the_gramians_rank_agrees_with_kalmans_test(reachable):
    a, b = randn(4, 4), randn(4, 1)
    a[reachable:, :reachable], b[reachable:] = 0, 0
    rotation = torch.linalg.qr(randn(4, 4)).Q
    a, b = rotation @ a @ rotation.T, rotation @ b
    kalman = np.linalg.matrix_rank(python_control.ctrb(a.numpy(), b.numpy()), tol=1e-9)
    model, x = linear(a, b, integrator="rk4", horizon=2.0), randn(1, 4)
    assert torch.linalg.matrix_rank(ct.gramian(model, x)[0], rtol=1e-13) == kalman == reachable
    assert ct.is_linearly_controllable(model, x).item() == (kalman == 4)


def test_a_unicycle_is_linearly_controllable_only_when_it_moves():
    model, x = affine(UNICYCLE, 3), randn(2, 3)
    assert ct.is_linearly_controllable(model, x).all()
    ct.set_control(model, torch.zeros(20))
    assert not ct.is_linearly_controllable(model, x).any()


@pytest.mark.parametrize("name", ["sphere", "SO3"])
def test_controllability_on_a_manifold_counts_its_own_dimension(name):
    model, x = build(name)
    assert ct.is_linearly_controllable(model, x).all()
    assert torch.linalg.matrix_rank(ct.gramian(model, x)[0], rtol=1e-12) == model.manifold.dim


def test_a_derivative_that_does_not_exist_is_named():
    model = affine([lambda x: x.abs().sqrt()], 1)
    with pytest.raises(ValueError, match="derivative of the flow of row 1 is not finite"):
        ct.endpoint_operator(model, [[1.0], [0.0]])
