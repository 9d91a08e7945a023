import pytest
import torch
from scipy.linalg import null_space

from pintune import control as ct
from tests.control.systems import autograd_jacobian, build, moved, randn, slope, trained


@pytest.mark.parametrize("name", ["two-layer", "sphere"])
@pytest.mark.parametrize("rows", [[0, 1, 2], [0, 1, 0, 2]], ids=["distinct", "repeated"])
def test_the_kernel_and_the_projection_agree_with_scipys_null_space(name, rows):
    model, x = build(name)
    x = x[rows]
    null = torch.tensor(null_space(autograd_jacobian(model, x).flatten(0, 1).numpy(), rcond=1e-10))
    basis, delta = ct.kernel(model, x), randn(len(null))
    torch.testing.assert_close(basis @ basis.T * model.dt, torch.eye(null.shape[1]).double())
    torch.testing.assert_close(basis.T @ basis * model.dt, null @ null.T)
    torch.testing.assert_close(ct.project(model, x, delta), null @ (null.T @ delta))


@pytest.mark.parametrize("gap", [1e-3, 1e-6, 1e-8])
def test_the_projection_stays_exact_for_samples_that_nearly_coincide(gap):
    model, x = build("two-layer")
    x[1] = x[0] + gap
    null = torch.tensor(null_space(autograd_jacobian(model, x).flatten(0, 1).numpy()))
    delta = randn(len(null))
    found = ct.project(model, x, delta)
    torch.testing.assert_close(found, null @ (null.T @ delta), rtol=0, atol=1e-13 / gap)
    assert (ct.endpoint_operator(model, x) @ found).abs().max() < 1e-11


def test_old_end_points_move_as_alpha_squared_when_projected_and_as_alpha_when_not():
    model, x, y = trained(held=4, total=5)
    plain = -ct.cost_gradient(model, x[4:], y[4:])[0]
    rates, before = [1e-4, 1e-6], model(x[:4]).detach()
    for direction, order in ((ct.project(model, x[:4], plain), 2), (plain, 1)):
        drifts = [(moved(model, x[:4], rate * direction) - before).norm() for rate in rates]
        assert slope(rates, drifts) == pytest.approx(order, abs=0.02)


def test_only_a_projected_descent_step_meets_both_conditions():
    model, x, y = trained(held=4, total=5)
    plain = -1e-3 * ct.cost_gradient(model, x[4:], y[4:])[0]
    projected = ct.project(model, x[:4], plain)
    good, forgets, climbs = (
        ct.check_update(model, delta, x[4:], y[4:], x[:4])
        for delta in (projected, plain, -projected)
    )
    assert (good.ok, forgets.ok, climbs.ok) == (True, False, False)
    assert (forgets.learns, forgets.keeps, climbs.learns, climbs.keeps) == (
        True,
        False,
        False,
        True,
    )
    assert good.drift == pytest.approx(
        (moved(model, x[:4], projected) - model(x[:4])).abs().max().item()
    )
    assert good.cost_after == pytest.approx(
        ((moved(model, x[4:], projected) - y[4:]) ** 2).item() / 2
    )


def test_a_basis_past_the_size_limit_is_refused():
    with pytest.raises(ValueError, match="limited to 8192 parameters"):
        ct.kernel(ct.ControlledODE(2, 1, state_dim=32), randn(1, 2))
