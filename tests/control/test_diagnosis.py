import torch

from pintune import control as ct
from tests.control.systems import affine, autograd_jacobian, build, constant, randn


def words(diagnosis):
    return " ".join(str(diagnosis).split())


def test_a_tanh_field_is_steerable_with_the_rest_of_its_control_free():
    model, x = build("two-layer")
    found = ct.diagnose(model, x)
    jacobian = autograd_jacobian(model, x).flatten(0, 1)
    assert found.free_directions == jacobian.shape[1] - torch.linalg.matrix_rank(jacobian) == 174
    assert found.bracket_generating
    for phrase in ("steerable", "174 of the control's 180", "no proof"):
        assert phrase in words(found)


def test_a_system_with_drift_is_called_accessible_and_never_steerable():
    found = ct.diagnose(affine([constant(1, 0)], 2, 1, drift=constant(0, 1)), randn(1, 2))
    assert found.bracket_generating
    assert not found.reversible
    assert (found.controllable, found.operator_rank) == (0, 0)
    assert "only accessible" in words(found)
    assert "steerable" not in words(found)


def test_fixed_end_points_are_not_promised_any_targets():
    found = ct.diagnose(*build("matrix"))
    assert found.bracket_generating
    assert "needs state_dim > n_out" in words(found)
    assert "steerable" not in words(found)


def test_a_coordinate_that_cannot_move_matters_only_if_it_is_read_out():
    hidden = ct.diagnose(affine([constant(0, 1)], 2, 1), randn(1, 2))
    seen = ct.diagnose(affine([constant(1, 0)], 2, 1), randn(1, 2))
    assert (hidden.bracket_generating, hidden.readout_rank, seen.readout_rank) == (False, 1, 0)
    assert "outputs can be moved independently" in words(hidden)
    assert "out of reach" in words(seen)


def test_a_row_of_a_rotation_has_two_directions():
    found = ct.diagnose(*build("SO3", samples=2))
    assert (found.state_directions, found.output_directions, found.operator_rank) == (6, 4, 4)


def test_a_large_ensemble_gets_its_free_directions_without_a_bracket_test():
    model = ct.ControlledODE(8, 1, steps=1).double()
    found = ct.diagnose(model, randn(300, 8))
    assert found.bracket_generating is None
    assert found.operator_rank == 9 * 8 + 9 + 9  # U less its padded column, b, one row of W
    assert "not tested" in words(found)
