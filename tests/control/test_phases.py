import copy

import pytest
import torch

from pintune import control as ct
from pintune._tune.result import ConflictError, TuningError
from tests.control.systems import (
    UNICYCLE,
    affine,
    autograd_jacobian,
    build,
    constant,
    exploding,
    randn,
    trained,
)

METHODS = {
    "learn": ct.learn,
    "refine": ct.refine,
    "three_phases": ct.three_phases,
    "q_folded": ct.q_folded,
    "penalty": lambda model, x, y: ct.penalty_method(model, x, y, held=0),
}


def errors(model, x, y):
    return (model(x).detach() - y).norm(dim=1)


def cosine_to_projection(step, vector, held):
    projected = vector - torch.linalg.pinv(held) @ (held @ vector)
    return float(torch.cosine_similarity(step, -projected, dim=0))


def test_a_step_of_phase_1_is_the_projected_gradient_and_no_longer_than_asked():
    model, x, y = trained(held=4, total=5)
    u, jacobian = ct.get_control(model), autograd_jacobian(model, x)[:, 0]
    gradient = jacobian[4] * (model(x) - y)[4].detach()
    ct.learn(model, x, y, held=4, max_steps=1, step_size=0.01, strict=False)
    step = ct.get_control(model) - u
    assert cosine_to_projection(step, gradient, jacobian[:4]) == pytest.approx(1, abs=1e-10)
    assert step.norm() * model.dt**0.5 == pytest.approx(0.01)


def test_a_step_of_phase_2_is_the_projected_control():
    model, x, y = trained(held=4, total=4)
    u, jacobian = ct.get_control(model), autograd_jacobian(model, x)[:, 0]
    ct.shrink(model, x, y, max_steps=1)
    assert cosine_to_projection(ct.get_control(model) - u, u, jacobian) == pytest.approx(1)


def test_a_step_of_phase_3_holds_later_rows_too():
    model, x, y = trained(held=4, total=4)
    y[1] += 0.02
    u, jacobian = ct.get_control(model), autograd_jacobian(model, x)[:, 0]
    ct.refine(model, x, y, rounds=1)
    step = ct.get_control(model) - u
    assert cosine_to_projection(step, -jacobian[1], jacobian[[0, 2, 3]]) == pytest.approx(1)


def test_the_drift_of_phase_1_is_proportional_to_the_step_size():
    model, x, y = trained(held=4, total=5)
    drifts = []
    for size in (0.02, 0.005):
        twin = copy.deepcopy(model)
        assert ct.learn(twin, x, y, held=4, step_size=size).converged
        assert errors(twin, x, y)[4] <= 1e-2
        drifts.append(errors(twin, x, y)[:4].max())
    assert drifts[0] / drifts[1] == pytest.approx(4, rel=0.2)


def test_phase_2_finds_the_least_energy_control_of_an_integrator():
    model = affine([constant(1.0)], 1, steps=4)
    ct.set_control(model, [4.0, 0.0, -2.0, 6.0])
    assert ct.shrink(model, [[0.0]], [[2.0]], step_size=1.0).converged
    assert ct.get_control(model).tolist() == pytest.approx([2, 2, 2, 2], abs=0.04)
    assert ct.memorizes(model, [[0.0]], [[2.0]], atol=1e-12)


def test_one_run_equals_the_phases_in_turn_and_its_history_is_true():
    model, x, y = trained()
    twin, first = copy.deepcopy(model), errors(model, x, y)
    history = ct.three_phases(model, x, y, held=4, atol=1e-6)
    ct.learn(twin, x, y, held=4, atol=1e-6)
    learnt = ct.control_norm(twin)
    ct.shrink(twin, x, y)
    ct.refine(twin, x, y, atol=1e-6)
    torch.testing.assert_close(ct.get_control(model), ct.get_control(twin))
    assert list(dict.fromkeys(history.phases)) == ["start", "learn", "shrink", "refine"]
    assert errors(model, x, y).max() <= 1e-6
    torch.testing.assert_close(history.errors[[0, -1]], torch.stack([first, errors(model, x, y)]))
    assert history.control_norms[-1] == pytest.approx(ct.control_norm(model))
    assert history.control_norms[-1] < 0.9 * learnt
    assert all(p.grad is None for p in model.parameters())


def test_three_phases_forget_under_a_fifth_of_what_the_penalty_method_does():
    model, x, y = trained(held=8, total=14)
    rival = copy.deepcopy(model)
    ct.three_phases(model, x, y, held=8, atol=1e-3)
    ct.penalty_method(rival, x, y, held=8, weight=0.1)
    ours, theirs = errors(model, x, y), errors(rival, x, y)
    assert ours[8:].mean() <= theirs[8:].mean()
    assert ours[:8].mean() <= theirs[:8].mean() / 5


def test_phase_3_never_raises_the_total_error_even_with_long_steps():
    model, x, y = trained(held=4, total=12)
    totals = ct.refine(model, x, y, step_size=5.0, rounds=5, strict=False).errors.norm(dim=1)
    assert len(totals) > 10
    assert (totals.diff() < 0).all()


def test_points_on_a_sphere_are_steered_to_fixed_end_points():
    model, x = build("sphere", samples=2, width=6)
    y = ct.Sphere().retract(model(x).detach() + 0.1 * randn(2, 3))
    ct.three_phases(model, x, y, shrink_steps=3, step_size=0.1)
    assert errors(model, x, y).max() <= 1e-2


def test_a_repeated_sample_is_harmless_in_float32_too():
    model = ct.ControlledODE(2, 1, steps=5)
    x, y = (part[[0, 1, 0, 2]].numpy() for part in ct.disc(3))
    ct.three_phases(model, x, y, atol=1e-3, shrink_steps=10)
    assert ct.memorizes(model, x, y, atol=1e-3)


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
class TestRefusals:
    def refuse(self, method, model, x, y, kind, message):
        before = ct.get_control(model)
        with pytest.raises(kind, match=message):
            method(model, x, y)
        assert torch.equal(ct.get_control(model), before)

    def test_one_input_with_two_targets(self, method):
        model, x = build("two-layer")
        self.refuse(method, model, x[[0, 1, 0]], randn(3, 2), ConflictError, "rows 0 and 2.*input")

    def test_one_target_for_two_inputs_under_fixed_end_points(self, method):
        model, x = build("matrix")
        self.refuse(method, model, x, randn(2, 3)[[0, 1, 1]], ValueError, "1 and 2.*invertible")

    def test_a_target_off_the_manifold(self, method):
        model, x = build("sphere")
        self.refuse(method, model, x, randn(3, 3), ValueError, "row 0 of y is not a point")

    def test_an_uncontrollable_system(self, method):
        model, message = affine([constant(1, 0)], 2), "not controllable.*row 0.*1 of 2 directions"
        self.refuse(method, model, [[0, 0]], [[1, 1]], ValueError, message)

    def test_a_two_layer_field_at_zero(self, method):
        model, x = build("two-layer")
        ct.set_control(model, 0 * ct.get_control(model))
        self.refuse(method, model, x, randn(3, 2), ValueError, "start from a random one")

    def test_a_flow_that_blows_up(self, method):
        self.refuse(method, exploding(), [[5.0]], [[0.0]], ValueError, "row 0 blows up")

    def test_a_frozen_control(self, method):
        model, x = build("two-layer")
        model.control[1].W.requires_grad_(False)
        self.refuse(method, model, x, randn(3, 2), ValueError, r"control\.1\.W is frozen")


def test_a_sample_without_room_is_named_and_the_model_is_unchanged():
    model, x = affine(UNICYCLE, 3), randn(2, 3)
    before, y = ct.get_control(model), model(x).detach()
    y[1] += 1
    with pytest.raises(ValueError, match="row 1 is not controllable while 1 other"):
        ct.learn(model, x, y, held=1)
    assert torch.equal(ct.get_control(model), before)


def test_running_out_of_steps_raises_unless_the_progress_is_wanted():
    model, x, y = trained()
    before = ct.get_control(model)
    with pytest.raises(TuningError, match="phase 1 left row 4") as caught:
        ct.learn(model, x, y, held=4, max_steps=1)
    assert not caught.value.result.converged
    with pytest.raises(TuningError, match="phase 3 left row"):
        ct.three_phases(model, x, y, held=4, max_steps=1, shrink_steps=1, rounds=1)
    assert torch.equal(ct.get_control(model), before)
    assert not ct.learn(model, x, y, held=4, max_steps=1, strict=False).converged
    assert not torch.equal(ct.get_control(model), before)


def test_an_interruption_leaves_the_control_as_it_was():
    calls = []

    def field(u, x):
        calls.append(None)
        if len(calls) > 40:
            raise KeyboardInterrupt
        return u

    model = ct.ControlledODE(1, 1, state_dim=1, steps=2, field=field, control_shape=1)
    before = ct.get_control(model)
    with pytest.raises(KeyboardInterrupt):
        ct.learn(model, [[0.0]], [[5.0]])
    assert torch.equal(ct.get_control(model), before)
