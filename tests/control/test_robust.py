import pytest
import torch

from pintune import control as ct
from tests.control.systems import affine, autograd_jacobian, constant, moved, randn, trained


def attack(model, x, radius):
    """The largest real shift, under the worst disturbance that autograd finds for each sample."""
    signs = autograd_jacobian(model, x).flatten(0, 1).sign()
    before = model(x).detach()
    return torch.stack([(moved(model, x, radius * sign) - before).abs() for sign in signs]).amax(0)


def test_the_worst_shift_is_attained_and_random_disturbances_stay_below_it():
    model, x, _ = trained(held=4, total=4)
    bound = ct.worst_shift(model, x, radius=1e-6)
    torch.testing.assert_close(attack(model, x, 1e-6), bound, rtol=1e-3, atol=0)
    noise = 1e-6 * randn(len(ct.get_control(model))).sign()
    assert ((moved(model, x, noise) - model(x)).abs() < bound).all()


def test_robust_tuning_lowers_the_real_shift_while_the_pins_hold():
    model, x, y = trained(held=6, total=6)
    before = attack(model, x, 1e-3).max()
    history = ct.robustify(model, x, y, atol=1e-5, max_steps=30)
    assert attack(model, x, 1e-3).max() < 0.6 * before
    assert (model(x) - y).abs().max() <= 1e-5
    assert history.errors.max() <= 1e-5
    assert history.shifts[-1] == pytest.approx(
        autograd_jacobian(model, x).abs().sum(2).max().item()
    )


def test_a_users_field_gets_the_known_optimum():
    # The end-point is the mean of sinh(u), so the shift is the mean of cosh(u): least if u is flat.
    model = ct.ControlledODE(
        1, 1, 1, steps=3, field=lambda u, x: u.sinh(), control_shape=1
    ).double()
    ct.set_control(model, torch.tensor([0.0, 1.0, 2.0]).double().asinh())
    history = ct.robustify(model, [[0.0]], [[1.0]], atol=1e-9, max_steps=20)
    assert history.shifts[-1] == pytest.approx(2**0.5, abs=1e-5)


def test_a_linear_system_has_nothing_to_gain():
    model, x = affine([constant(1.0)], 1), randn(1, 1)
    before = ct.get_control(model)
    assert ct.robustify(model, x, model(x)).converged
    assert torch.equal(ct.get_control(model), before)


def test_samples_that_are_not_memorized_are_refused():
    model, x, y = trained()
    with pytest.raises(ValueError, match=r"row 4 has an error.*learn the samples first"):
        ct.robustify(model, x, y)
