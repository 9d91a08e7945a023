import numpy as np
import pytest
import torch
from scipy.optimize import minimize, nnls

from pintune._solver.dual import DirectDual


def solved(jacobian, low, high, damping):
    dual = DirectDual(jacobian @ jacobian.T, torch.zeros(len(low), dtype=torch.long))
    return dual.solve(low, high, damping).weights


@pytest.mark.parametrize("damping", [1e-1, 1e-5])
@pytest.mark.parametrize(("rows", "columns"), [(1, 3), (30, 100), (60, 40), (80, 10)])
def test_one_sided_rows_agree_with_nonnegative_least_squares(rows, columns, damping):
    jacobian = torch.randn(rows, columns, dtype=torch.float64) / columns**0.5
    low = torch.randn(rows, dtype=torch.float64)
    upper = np.linalg.cholesky((jacobian @ jacobian.T).numpy() + damping * np.eye(rows)).T
    expected, _ = nnls(upper, np.linalg.solve(upper.T, low.numpy()), maxiter=10_000)
    weights = solved(jacobian, low, low + torch.inf, damping)
    np.testing.assert_allclose(weights @ jacobian, expected @ jacobian.numpy(), atol=1e-6)


def test_bands_and_equalities_give_the_least_norm_step():
    jacobian = torch.randn(20, 30, dtype=torch.float64)
    low = torch.randn(20, dtype=torch.float64)
    high = low + torch.tensor([0.0] * 5 + [1.5] * 10 + [torch.inf] * 5)
    j = jacobian.numpy()
    expected = minimize(
        lambda z: z @ z / 2,
        np.zeros(30),
        jac=lambda z: z,
        constraints=[
            {"type": "eq", "fun": lambda z: (j @ z - low.numpy())[:5]},
            {"type": "ineq", "fun": lambda z: (j @ z - low.numpy())[5:]},
            {"type": "ineq", "fun": lambda z: (high.numpy() - j @ z)[5:15]},
        ],
        method="SLSQP",
        tol=1e-13,
    ).x
    np.testing.assert_allclose(solved(jacobian, low, high, 1e-10) @ jacobian, expected, atol=1e-5)


def test_rows_that_hold_need_no_step():
    low = -torch.ones(4, dtype=torch.float64)
    assert not solved(torch.randn(4, 6, dtype=torch.float64), low, -low, 1e-6).any()
