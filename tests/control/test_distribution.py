import pytest
import torch

from pintune import control as ct
from tests.control.systems import BROCKETT, UNICYCLE, affine, build, constant, randn, rows

CHAINED = [lambda x: rows(1, 0, x[:, 1], x[:, 2], x[:, 3]), constant(0, 1, 0, 0, 0)]


@pytest.mark.parametrize("fields", [UNICYCLE, BROCKETT], ids=["unicycle", "brockett"])
def test_one_bracket_completes_the_classic_nonholonomic_systems(fields):
    x = randn(3)
    assert ct.distribution_ranks(fields, x) == (2, 3, 3)
    assert ct.is_bracket_generating(fields, x, depth=1)
    assert not ct.is_bracket_generating(fields, x, depth=0)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_commuting_pair_is_not_bracket_generating_at_any_scale(scale):
    a = randn(3, 3)
    pair = [lambda x: scale * x @ a, lambda x: scale * x @ a @ a]
    assert ct.distribution_ranks(pair, randn(3)) == (2, 2, 2)
    scaled = [lambda x, g=g: scale * g(x) for g in CHAINED]
    assert ct.distribution_ranks(scaled, randn(5)) == (2, 3, 4)


def test_the_chained_form_gains_one_direction_at_each_depth():
    assert ct.distribution_ranks(CHAINED, randn(5), depth=3) == (2, 3, 4, 5)


def test_the_martinet_system_needs_a_deeper_bracket_on_its_singular_plane():
    fields = [lambda x: rows(1, 0, x[:, 1] ** 2), constant(0, 1, 0)]
    assert ct.distribution_ranks(fields, [0.0, 1.0, 0.0]) == (2, 3, 3)
    assert ct.distribution_ranks(fields, [0, 0, 0]) == (2, 2, 3)


def test_the_distribution_is_the_span_of_the_listed_maneuver_set():
    fields = [lambda x, a=a: torch.tanh(x @ a) for a in randn(3, 4, 4)]
    x = randn(5, 4)
    for depth, expected in enumerate([3, 6, 17]):  # the free Lie algebra has 3 + 3 + 8 + 3 here
        listed = torch.stack([g(x).flatten() for g in ct.maneuver_set(fields, depth)])
        basis = ct.distribution(fields, x, depth).flatten(1)
        assert len(basis) == torch.linalg.matrix_rank(listed, rtol=1e-11) == expected
        torch.testing.assert_close(listed @ basis.T @ basis, listed)


def test_identical_unicycles_cannot_be_steered_apart_but_a_tanh_field_steers_any_ensemble():
    assert ct.distribution_ranks(UNICYCLE, randn(2, 3)) == (2, 3, 3)
    model, x = build("two-layer", samples=12)
    assert ct.distribution_ranks(model, x, depth=0) == (48,)
    assert ct.is_bracket_generating(model, x)


def test_a_field_without_a_bias_cannot_separate_opposite_points():
    model = ct.ControlledODE(2, 1, state_dim=3, field=lambda u, x: torch.tanh(x @ u.T)).double()
    assert ct.is_bracket_generating(model, [[1, 2], [2, 1]])
    assert ct.distribution_ranks(model, [[1, 2], [-1, -2]]) == (3, 3, 3)


def test_zero_padding_is_tested_on_the_whole_state_space():
    plane = ct.ControlAffine([constant(1, 0, 0), constant(0, 1, 0)])
    model = ct.ControlledODE(2, 1, state_dim=3, field=plane).double()
    assert not ct.is_bracket_generating(model, randn(2))


def test_two_spin_axes_generate_all_rotations():
    def spin(i, j):
        skew = torch.zeros(3, 3, dtype=torch.float64)
        skew[i, j], skew[j, i] = 1, -1
        return lambda x: (x.view(-1, 3, 3) @ skew).flatten(1)

    model = affine([spin(0, 1), spin(1, 2)], 9, manifold=ct.SO3())
    x = ct.SO3().chart(randn(3))
    assert ct.distribution_ranks(model, x, depth=1) == (2, 3)
    assert ct.is_bracket_generating(model, x)


def test_a_field_that_vmap_refuses_has_ranks_too():
    model, x = build("in-place", samples=1)
    assert ct.distribution_ranks(model, x) == (2, 2, 2)


def test_ranks_leave_the_random_state_alone():
    x = randn(3)
    state = torch.get_rng_state()
    ct.distribution_ranks(UNICYCLE, x)
    assert torch.equal(torch.get_rng_state(), state)


def test_requests_that_cannot_be_answered_are_refused():
    with pytest.raises(ValueError, match="depth of 9 is past the limit of 3"):
        ct.is_bracket_generating(UNICYCLE, randn(3), depth=9)
    with pytest.raises(ValueError, match="rows 0 and 2 are the same point"):
        ct.is_bracket_generating(UNICYCLE, randn(2, 3)[[0, 1, 0]])
    with pytest.raises(ValueError, match="past the limit of 2,048"):
        ct.is_bracket_generating(UNICYCLE, randn(700, 3))
    with pytest.raises(ValueError, match="not finite at row 1"):
        ct.is_bracket_generating([lambda x: 1 / x], [[1.0], [0.0]])
