import pytest
import torch
from torchdiffeq import odeint

from pintune import control as ct
from tests.control.systems import BROCKETT, UNICYCLE, drive, randn, rows, slope, turn


def test_the_bracket_of_linear_fields_is_the_commutator():
    a, b, x = randn(3, 3), randn(3, 3), randn(4, 3)
    bracket = ct.lie_bracket(lambda z: z @ a.T, lambda z: z @ b.T)
    torch.testing.assert_close(bracket(x), x @ (b @ a - a @ b).T)
    torch.testing.assert_close(bracket(x[0]), (b @ a - a @ b) @ x[0])


def test_driving_and_turning_make_a_sideways_move():
    x = randn(4, 3)
    sideways = rows(x[:, 2].sin(), -x[:, 2].cos(), 0)
    torch.testing.assert_close(ct.lie_bracket(drive, turn)(x), sideways)


def test_nested_brackets_satisfy_jacobis_identity():
    f, g, h = (lambda z, a=a: torch.tanh(z @ a) for a in randn(3, 3, 3))
    x = randn(2, 3)
    terms = [
        ct.lie_bracket(a, ct.lie_bracket(b, c))(x) for a, b, c in ((f, g, h), (g, h, f), (h, f, g))
    ]
    assert terms[0].norm() > 0.1
    assert sum(terms).norm() < 1e-12


def test_two_orders_of_flowing_end_epsilon_squared_brackets_apart():
    def flow(g, x, time):
        span = torch.tensor([0, time], dtype=torch.float64)
        return odeint(lambda t, z: g(z), x, span, rtol=1e-13, atol=1e-15)[-1]

    g1, g2 = (lambda z, a=a: torch.sin(z @ a) for a in randn(2, 3, 3))
    x, times = randn(1, 3), [1e-2, 1e-3]
    gaps = [flow(g2, flow(g1, x, e), e) - flow(g1, flow(g2, x, e), e) for e in times]
    rest = [
        (gap - e**2 * ct.lie_bracket(g1, g2)(x)).norm() for gap, e in zip(gaps, times, strict=True)
    ]
    assert slope(times, [gap.norm() for gap in gaps]) == pytest.approx(2, abs=0.05)
    assert slope(times, rest) == pytest.approx(3, abs=0.1)


def test_maneuver_sets_grow_by_all_pairs():
    assert [len(ct.maneuver_set(UNICYCLE, depth)) for depth in range(4)] == [2, 3, 5, 12]
    assert ct.maneuver_set(BROCKETT, 1)[2](randn(3)).tolist() == [0, 0, 2]
    assert repr(ct.maneuver_set([drive, drive], 2)[-1]) == "[drive, [drive, drive]]"


def test_sets_past_the_limits_are_refused():
    with pytest.raises(ValueError, match="depth of 4 is past the limit of 3"):
        ct.maneuver_set(UNICYCLE, 4)
    with pytest.raises(ValueError, match="past the limit of 100,000"):
        ct.maneuver_set([drive] * 10, 3)
