import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import pintune as pt
from pintune.control import ControlledODE, disc
from tests.zoo import ZOO, Net, bits, call, flags, mlp, take


@pytest.mark.parametrize("metric", ["whitened", "euclidean"])
def test_fixes_are_learnt_and_pins_keep_their_answers(task, metric):
    result = pt.tune(task.model, task.learn, task.keep, metric=metric)
    assert result.ok
    assert result.status == "solved"
    assert torch.equal(task.model(task.x_new).argmax(1), task.y_new)
    assert torch.equal(task.model(task.x).argmax(1), task.y)
    assert (result.learned, result.kept) == (5, 200)
    assert result.history[-1].violation == 0
    assert "Nothing is promised" in result.summary()


@pytest.mark.parametrize("name", ZOO)
def test_every_architecture_is_tuned(name):
    build, draw, _ = ZOO[name]
    model, x = build().eval(), draw(8)
    y = call(model, x).argmax(1)
    y[0] = (y[0] + 1) % 3
    pins = pt.Labels(x, y)
    pt.tune(model, pins[:1], pins[1:])
    assert [int(call(model, take(x, [i])).argmax()) for i in range(8)] == y.tolist()


def test_a_linear_model_gets_the_least_norm_change():
    model = nn.Linear(12, 1, bias=False).double()
    before = model.weight.detach().clone()
    x, y = torch.randn(5, 12).double(), torch.randn(5, 1).double()
    pt.tune(model, pt.Outputs(x, y, atol=1e-10), metric="euclidean")
    expected = torch.linalg.pinv(x) @ (y - x @ before.T)
    torch.testing.assert_close(model.weight - before, expected.T)


def test_a_controlled_ode_keeps_its_end_points_to_nine_digits():
    model = ControlledODE(2, 1, state_dim=8, steps=10).double()
    x, y = disc(32, seed=0)
    first = pt.tune(model, pt.Outputs(x[:16], y[:16], atol=1e-9))
    pt.tune(model, pt.Outputs(x[16:], y[16:], atol=1e-9), first.pins)
    assert (model(x) - y).abs().max() <= 1e-9


def test_the_last_digits_are_reached_along_a_curved_valley():
    model = ControlledODE(2, 1).double()
    x, y = disc(52, seed=0)
    pt.control.q_folded(model, x, y)
    pt.tune(model, pt.Outputs(x, y, atol=1e-9), metric="euclidean")
    assert (model(x) - y).abs().max() <= 1e-9


def test_shrink_reaches_the_least_norm_parameters_of_a_linear_model():
    model = nn.Linear(12, 1, bias=False).double()
    x, y = torch.randn(5, 12).double(), torch.randn(5, 1).double()
    pt.tune(model, pt.Outputs(x, y, atol=1e-9), shrink=True)
    torch.testing.assert_close(model.weight, (torch.linalg.pinv(x) @ y).T, atol=1e-2, rtol=0)
    assert (model(x) - y).abs().max() <= 1e-9


def test_shrink_alone_keeps_labels_with_smaller_weights(task):
    def norm():
        return nn.utils.parameters_to_vector(task.model.parameters()).norm()

    before = norm()
    pt.tune(task.model, [], task.keep[:30], shrink=True)
    assert norm() < before / 2
    assert torch.equal(task.model(task.x[:30]).argmax(1), task.y[:30])


def test_pins_carry_from_round_to_round(task):
    pins, xs, ys = task.keep, [task.x], [task.y]
    for _ in range(4):
        xs.append(torch.randn(3, 8))
        ys.append(torch.randint(0, 4, (3,)))
        pins = pt.tune(task.model, pt.Labels(xs[-1], ys[-1]), pins).pins
    assert sum(map(len, pins)) == 212
    assert torch.equal(task.model(torch.cat(xs)).argmax(1), torch.cat(ys))


def test_kept_pins_that_never_held_are_left_out_and_reported(task):
    y = task.y.clone()
    y[[3, 7]] = (y[[3, 7]] + 1) % 4
    empty = pt.Labels(task.x[:0], y[:0])
    result = pt.tune(task.model, task.learn, [empty, pt.Labels(task.x, y)])
    assert result.skipped == [(1, 3), (1, 7)]
    assert [len(pins) for pins in result.pins] == [5, 198]
    assert pt.verify(task.model, result.pins).ok
    assert "2 of the kept pins did not hold" in result.summary()


def test_recorded_pins_repair_another_fine_tuning(task):
    recorded = pt.Labels.record(task.model, task.x)
    with torch.no_grad():
        task.model[0].weight.add_(torch.randn(48, 8) / 10)
    assert not pt.verify(task.model, recorded).ok
    pt.tune(task.model, recorded)
    assert torch.equal(task.model(task.x).argmax(1), task.y)


def test_nothing_changes_when_everything_holds(task):
    before = bits(task.model)
    result = pt.tune(task.model, task.keep[:10], task.keep[10:])
    assert bits(task.model) == before
    assert result.patch.names == ()


def test_margins_are_met(task):
    pt.tune(task.model, pt.Labels(task.x_new, task.y_new, margin=3.0), task.keep)
    top = task.model(task.x_new).topk(2)
    assert torch.equal(top.indices[:, 0], task.y_new)
    assert (top.values[:, 0] - top.values[:, 1] > 3).all()


def test_a_fix_far_down_many_classes_is_learnt():
    model, x = mlp(16, 64, 300), torch.randn(100, 16)
    worst = model(x[:5]).argmin(1)
    result = pt.tune(model, pt.Labels(x[:5], worst), pt.Labels.record(model, x[5:]))
    assert torch.equal(model(x[:5]).argmax(1), worst)
    assert pt.verify(model, result.pins).ok


@pytest.mark.parametrize("shape", [(), (1,), (4,)])
def test_single_and_multi_label_logits_are_compared_with_zero(shape):
    inner = mlp(8, 32, shape[0] if shape else 1)
    model = Net(lambda m, x: m.inner(x).squeeze() if not shape else m.inner(x), inner=inner)
    x = torch.randn(40, 8)
    y = model(x) > 0
    y[:3] = ~y[:3]
    assert len(pt.verify(model, pt.Labels(x, y)).broken) == 3
    pt.tune(model, pt.Labels(x[:3], y[:3]), pt.Labels(x[3:], y[3:]))
    assert torch.equal(model(x) > 0, y)


def test_labels_and_outputs_mix(task):
    outputs = pt.Outputs.record(task.model, task.x[:20])
    pt.tune(task.model, task.learn, [outputs, task.keep[20:]])
    assert (task.model(task.x[:20]) - outputs.y).abs().max() <= 1e-4
    assert torch.equal(task.model(task.x_new).argmax(1), task.y_new)


def test_wide_tolerances_hold_more_rows_than_there_are_parameters():
    model, x = mlp(4, 16, 2), torch.randn(600, 4)
    keep, new = pt.Outputs.record(model, x, atol=0.2), torch.randn(1, 4)
    target = model(new).detach() + 0.22
    pt.tune(model, pt.Outputs(new, target), keep)
    assert (model(x) - keep.y).abs().max() <= 0.2
    assert (model(new) - target).abs().max() <= 1e-4


def test_outputs_too_small_for_the_headroom_are_still_tuned(task):
    model = Net(lambda m, x: nn.functional.normalize(m.inner(x)) / 20, inner=task.model)
    pt.tune(model, task.learn, task.keep)
    assert torch.equal(model(task.x_new).argmax(1), task.y_new)


def test_a_model_that_ends_in_a_softmax_is_tuned_though_confidently_wrong(task):
    model = Net(lambda m, x: (3 * m.inner(x)).softmax(1), inner=task.model)
    pt.tune(model, task.learn, task.keep)
    assert torch.equal(model(task.x_new).argmax(1), task.y_new)
    assert torch.equal(model(task.x).argmax(1), task.y)


def test_holdout_is_scored_but_never_seen(task):
    x = torch.randn(2000, 8)
    y = (task.model(x) + torch.randn(2000, 4) / 2).argmax(1)
    before, twin = task.model(x).argmax(1) == y, copy.deepcopy(task.model)
    held = pt.tune(task.model, task.learn, task.keep, holdout=pt.Labels(x, y), max_drop=100).holdout
    pt.tune(twin, task.learn, task.keep)
    after = task.model(x).argmax(1) == y
    assert bits(twin)["tensors"] == bits(task.model)["tensors"]
    assert (held.before, held.after) == (before.double().mean(), after.double().mean())
    assert [row for _, row in held.negative] == (before & ~after).nonzero()[:, 0].tolist()
    assert held.positive_flips == (after & ~before).sum() > 0


def test_only_the_chosen_parameters_change(task):
    before = copy.deepcopy(task.model.state_dict())
    result = pt.tune(task.model, task.learn, task.keep[:40], params="0.w*")
    changed = [k for k, v in task.model.state_dict().items() if not torch.equal(v, before[k])]
    assert changed == list(result.patch.names) == ["0.weight"]


@pytest.mark.parametrize("params", [None, ["*"]])
def test_frozen_parameters_stay_out(task, params):
    task.model[2].requires_grad_(False)
    result = pt.tune(task.model, task.learn, task.keep[:40], params=params)
    assert result.patch.names == ("0.weight", "0.bias")


def test_flags_gradients_and_random_state_are_left_alone(task):
    task.model[1].eval()
    task.model[0].bias.requires_grad_(False)
    task.model(task.x).sum().backward()
    grad, before, state = (
        task.model[0].weight.grad.clone(),
        flags(task.model),
        torch.get_rng_state(),
    )
    pt.tune(task.model, task.learn, task.keep)
    assert flags(task.model) == before
    assert torch.equal(task.model[0].weight.grad, grad)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_grad_mode_does_not_matter(task, context):
    with context():
        pt.tune(task.model, pt.Labels(task.x_new.clone(), task.y_new), task.keep)
    assert torch.equal(task.model(task.x_new).argmax(1), task.y_new)


@pytest.mark.parametrize("form", ["float64 array", "list", "tuple", "mapping", "forward"])
def test_inputs_come_in_any_structure(task, form):
    def run(m, a, b):
        return SimpleNamespace(logits=m.inner(torch.cat([a, b], 1)))

    model, shape, options = {
        "float64 array": (task.model, lambda x: x.numpy().astype(np.float64), {}),
        "list": (task.model, lambda x: x.tolist(), {}),
        "tuple": (Net(run, inner=task.model), lambda x: (x[:, :3], x[:, 3:]), {}),
        "mapping": (Net(run, inner=task.model), lambda x: {"b": x[:, 3:], "a": x[:, :3]}, {}),
        "forward": (task.model, lambda x: {"z": x}, {"forward": lambda m, batch: m(batch["z"])}),
    }[form]
    keep = pt.Labels.record(model, shape(task.x), **options)
    result = pt.tune(model, pt.Labels(shape(task.x_new), task.y_new.tolist()), keep, **options)
    assert pt.verify(model, result.pins, **options).ok
    assert torch.equal(task.model(task.x_new).argmax(1), task.y_new)
    assert torch.equal(task.model(task.x).argmax(1), task.y)


def test_progress_is_quiet_off_a_terminal_unless_asked(task, capsys):
    pt.tune(copy.deepcopy(task.model), task.learn, task.keep)
    assert capsys.readouterr() == ("", "")
    pt.tune(task.model, task.learn, task.keep, progress=True)
    assert "%|" in capsys.readouterr().err


def test_a_fix_on_features_that_no_pin_uses_is_no_conflict():
    model, x = torch.nn.Linear(4096, 3), torch.zeros(4000, 4096)
    x[:, :4] = torch.randn(4000, 4)
    fix, keep = torch.ones(1, 4096), pt.Labels.record(model, x)
    pt.tune(model, pt.Labels(fix, y := model(fix).argmin(1)), keep)
    assert torch.equal(model(torch.cat([fix, x])).argmax(1), torch.cat([y, keep.y]))


def test_progress_never_counts_past_its_total():
    from pintune._progress import Progress

    with Progress() as progress:
        progress.stage("checking", 10)
        progress.advance(30)
        assert progress._bar.total == 30
