import pytest
import torch

from pintune import control as ct
from tests.control.systems import affine, build, constant, randn


def test_costs_of_an_integrator_match_a_hand_calculation():
    model = affine([constant(1.0)], 1, steps=2, horizon=4.0)
    ct.set_control(model, [1.0, 2.0])  # moves every point by 6, and ∫u² dt = 10
    x, y = [[0.0], [1.0]], [[6.0], [4.0]]
    assert ct.sample_cost(model, x, y).tolist() == [0, 4.5]
    assert ct.ensemble_cost(model, x, y, weight=0.5).item() == 9 + 5
    assert ct.control_norm(model) == pytest.approx(10**0.5)
    assert ct.memorizes(model, x[:1], y[:1])
    assert not ct.memorizes(model, x, y, atol=2.9)


def test_the_cost_gradient_is_autograds_over_the_time_step():
    model, x = build("two-layer")
    y = randn(3, 2)
    gradients = torch.autograd.grad(((model(x) - y)[1] ** 2).sum() / 2, list(model.parameters()))
    expected = torch.cat([g.flatten() for g in gradients])
    torch.testing.assert_close(ct.cost_gradient(model, x, y)[1] * model.dt, expected)
    ct.sample_cost(model, x, y)[1].backward()
    torch.testing.assert_close(torch.cat([p.grad.flatten() for p in model.parameters()]), expected)


def test_targets_must_match_the_inputs():
    model, x = build("two-layer")
    with pytest.raises(ValueError, match="3 inputs, but y has 2"):
        ct.memorizes(model, x, randn(2, 2))
