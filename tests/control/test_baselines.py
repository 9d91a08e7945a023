import pytest
import torch

from pintune import control as ct
from tests.control.systems import affine, autograd_jacobian, constant, linear, randn


def ridge(model, x, y, weight, anchor):
    """The exact minimiser for a system whose end-points are affine in the control."""
    jacobian, u = autograd_jacobian(model, x).flatten(0, 1), ct.get_control(model)
    wanted = (y - model(x).detach()).flatten() + jacobian @ (u - anchor)
    normal = jacobian.T @ jacobian + weight * model.dt * torch.eye(len(u)).double()
    return anchor + torch.linalg.solve(normal, jacobian.T @ wanted)


def test_q_folded_finds_the_ridge_solution_of_a_linear_system():
    model, x, y = linear(randn(3, 3), randn(3, 2)), randn(4, 3), randn(4, 3)
    expected = ridge(model, x, y, 0.3, 0 * ct.get_control(model))
    assert ct.q_folded(model, x, y, weight=0.3).converged
    torch.testing.assert_close(ct.get_control(model), expected, rtol=0, atol=1e-6)


def test_the_penalty_method_ignores_held_rows_and_stays_near_the_old_control():
    model, x, y = linear(randn(3, 3), randn(3, 2)), randn(4, 3), randn(4, 3)
    expected = ridge(model, x[3:], y[3:], 0.3, ct.get_control(model))
    with torch.no_grad():
        assert ct.penalty_method(model, x, y, held=3, weight=0.3).converged
    torch.testing.assert_close(ct.get_control(model), expected, rtol=0, atol=1e-6)


def test_q_folded_memorizes_the_disc_and_says_when_it_has_not():
    model, (x, y) = ct.ControlledODE(2, 1).double(), ct.disc(16)
    assert not ct.q_folded(model, x, y, max_steps=2).converged
    assert ct.q_folded(model, x, y, atol=1e-4).converged
    assert (model(x) - y).abs().max() <= 1e-4


def test_the_line_search_backs_away_from_a_blow_up():
    model = affine([constant(30.0)], 1, drift=lambda x: x**2, steps=30)
    ct.set_control(model, torch.zeros(30))
    assert ct.q_folded(model, [[0.0]], [[50.0]], atol=1e-6).converged
    assert model(torch.zeros(1, 1)).item() == pytest.approx(50, abs=1e-6)
