import numpy as np
import pytest
import torch
from scipy.optimize import minimize, nnls

from pintune._jacobian.operator import GramOperator
from pintune._solver.cholesky import Cholesky
from pintune._solver.dual import DirectDual
from pintune._solver.iterative import IterativeDual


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


def test_an_operator_of_a_matrix_has_its_diagonal_and_products():
    gram, vector = torch.randn(200, 200).double(), torch.randn(200).double()
    operator = GramOperator.of(gram)
    assert torch.equal(operator.diagonal(), gram.diagonal())
    assert torch.equal(operator.times(vector), gram @ vector)


def test_rows_that_hold_need_no_step():
    low = -torch.ones(4, dtype=torch.float64)
    assert not solved(torch.randn(4, 6, dtype=torch.float64), low, -low, 1e-6).any()


def test_an_updated_factor_solves_as_a_new_one_does():
    jacobian = torch.randn(500, 600, dtype=torch.float64)
    gram, inside = jacobian @ jacobian.T, torch.rand(500) < 0.8
    factor = Cholesky(gram)
    for _ in range(5):
        inside[torch.randint(500, (6,))] ^= True
        active = inside.nonzero()[:, 0]
        factor.follow(active, 0.1)
        matrix = gram[active][:, active] + 0.1 * torch.eye(len(active), dtype=torch.float64)
        right = torch.randn(len(active), dtype=torch.float64)
        torch.testing.assert_close(factor.solve(right), torch.linalg.solve(matrix, right))
        torch.testing.assert_close(factor.squares(right[None])[0], right @ matrix @ right)
    assert factor.work < 3 * len(active) ** 3 / 3


@pytest.mark.parametrize("width", [0.0, 1.0, torch.inf])
def test_conjugate_gradients_reach_the_direct_solution(width):
    jacobian = torch.randn(120, 200, dtype=torch.float64)
    gram, low = jacobian @ jacobian.T, torch.randn(120, dtype=torch.float64)
    rows = torch.randperm(120).view(6, 20)
    dual = IterativeDual(GramOperator(gram.mv, gram[rows[:, :, None], rows[:, None]], rows))
    for _ in range(8):  # Each gains a digit.
        weights, moves = dual.solve(low, low + width, 0.01)
    torch.testing.assert_close(weights, solved(jacobian, low, low + width, 0.01), atol=1e-6, rtol=0)
    torch.testing.assert_close(moves, gram @ weights)
