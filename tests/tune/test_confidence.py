"""``confidence=``, judged by a plain softmax of each sample alone."""

import json

import pytest
import torch
from safetensors import safe_open
from torch import nn

import pintune as pt
from tests.pins.kinds import token_labels
from tests.zoo import Net, bits, mlp


@torch.no_grad()
def chances(model, x, y):
    return torch.stack(
        [model(row[None])[0].double().softmax(0)[own] for row, own in zip(x, y, strict=True)]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reach", [None, 0])
@pytest.mark.parametrize("confidence", [0.6, 0.9, 0.99])
def test_fixes_get_it_and_pins_that_had_it_keep_it(task, confidence, reach, dtype):
    model, x, x_new = task.model.to(dtype), task.x.to(dtype), task.x_new.to(dtype)
    keep = pt.Labels.record(model, x)
    had = chances(model, x, keep.y) > confidence + 0.01 * (1 - confidence)
    result = pt.tune(model, pt.Labels(x_new, task.y_new), keep, confidence=confidence, reach=reach)
    assert (chances(model, x_new, task.y_new) >= confidence).all()
    assert (chances(model, x, keep.y)[had] >= confidence).all()
    assert result.kept >= 198
    assert pt.verify(model, result.pins).ok


def test_a_fix_that_is_right_but_unsure_is_raised(task):
    row = chances(task.model, task.x, task.y).argmin()[None]
    pt.tune(task.model, task.keep[row], task.keep, confidence=0.9)
    assert chances(task.model, task.x[row], task.y[row]) >= 0.9


def test_it_is_remembered_through_files_and_later_rounds(task, tmp_path):
    had = chances(task.model, task.x, task.y) >= 0.8
    first = pt.tune(task.model, task.learn, task.keep, confidence=0.8)
    assert torch.equal(first.pins[1].confidence, had.double() * 0.8)
    pt.save_pins(first.pins, tmp_path / "pins")
    pins = pt.load_pins(tmp_path / "pins")
    for options in ({"reach": 0}, {"confidence": 0.55}, {}):
        x = torch.randn(3, 8)
        pins = pt.tune(task.model, pt.Labels(x, task.model(x).argmin(1)), pins, **options).pins
        assert (chances(task.model, task.x_new, task.y_new) >= 0.8).all()
        assert (chances(task.model, task.x, task.y)[had] >= 0.8).all()


def test_verify_and_protect_hold_a_model_to_it(task):
    pins = pt.tune(task.model, task.learn, task.keep, confidence=0.9).pins
    with pt.protect(task.model, pins):
        for parameter in task.model[2].parameters():
            parameter.data.mul_(0.7)
        assert torch.equal(task.model(task.x_new).argmax(1), task.y_new)
        assert pt.verify(task.model, pins[0]).broken
    assert (chances(task.model, task.x_new, task.y_new) >= 0.9).all()


def test_a_file_has_a_version_that_older_readers_refuse(task, tmp_path):
    pt.save_pins(pt.tune(task.model, task.learn, confidence=0.9).pins, tmp_path / "pins")
    with safe_open(tmp_path / "pins", "pt") as file:
        assert json.loads(file.metadata()["pintune"])["version"] == 4


@pytest.mark.parametrize("logits", [1, 4])
def test_single_and_multi_label_logits_get_it_by_the_sigmoid(logits):
    model, x = mlp(8, 48, logits), torch.randn(3, 8)
    y = model(x) < 0
    pt.tune(
        model,
        pt.Labels(x, y),
        pt.Labels.record(model, torch.randn(30, 8), multi_label=True),
        confidence=0.9,
    )
    assert ((model(x).sigmoid() - y.float()).abs() <= 0.1).all()


def test_a_model_that_ends_in_a_softmax_is_taken_at_its_word(task):
    model = Net(lambda m, x: m.inner(x).softmax(1), inner=task.model)
    pt.tune(model, task.learn, task.keep, confidence=0.9)
    assert (model(task.x_new).gather(1, task.y_new[:, None]) >= 0.9).all()


def test_every_pinned_token_gets_it():
    case = token_labels()
    pt.tune(case.model, case.pins([0], case.wrong), case.pins([1, 2], case.right), confidence=0.7)
    logits = case.model(case.x[0][None]).logits[0]
    assert (logits.softmax(1)[1:].gather(1, case.wrong[0][1:, None]) >= 0.7).all()


def test_past_the_limit_of_the_head_the_error_names_that_limit():
    """Behind the norm a vector has length 2, so the margin is at most 2: a chance of 0.88."""
    model = nn.Sequential(mlp(6, 32, 4), nn.LayerNorm(4), nn.Linear(4, 2, bias=False))
    model[2].weight.data = torch.tensor([[0.5, -0.5, 0.5, -0.5], [0, 0, 0, 0]])
    x = torch.randn(2, 6)
    learn, before = pt.Labels(x, model(x).argmin(1)), bits(model)
    with pytest.raises(ValueError, match=r"at most about 0\.88\b"):
        pt.tune(model, learn, params="0.*", confidence=0.9)
    assert bits(model) == before
    pt.tune(model, learn, params="0.*", confidence=0.86)
    assert (chances(model, x, learn.y) >= 0.86).all()
    pt.tune(model, learn, confidence=0.99)  # With the head.
    assert (chances(model, x, learn.y) >= 0.99).all()


@pytest.mark.parametrize("confidence", [0, 1, 90, float("nan")])
def test_it_must_be_a_probability(task, confidence):
    with pytest.raises(ValueError, match="between 0 and 1"):
        pt.tune(task.model, task.learn, confidence=confidence)


def test_outputs_may_be_kept_beside_it_but_not_learnt(task):
    outputs = pt.Outputs.record(task.model, task.x[:10])
    with pytest.raises(ValueError, match="no meaning for Outputs"):
        pt.tune(task.model, outputs, confidence=0.9)
    pt.tune(task.model, task.learn, outputs, confidence=0.9)
    assert (chances(task.model, task.x_new, task.y_new) >= 0.9).all()
    assert (task.model(task.x[:10]) - outputs.y).abs().max() <= 1e-4


@pytest.mark.filterwarnings("ignore:the pins hold")
@pytest.mark.parametrize("options", [{}, {"reach": 0}, {"confidence": 0.9}])
def test_the_result_has_the_real_confidence_before_and_after(task, options):
    x = torch.randn(50, 8)
    sets = {"learn": task.learn, "keep": task.keep, "holdout": pt.Labels.record(task.model, x)}
    for _ in range(2):  # The second round recalls what the first one saw.
        before = {role: chances(task.model, own.x, own.y) for role, own in sets.items()}
        result = pt.tune(task.model, **sets, **options, max_drop=100)
        for role, own in sets.items():
            found, after = result.confidence[role], chances(task.model, own.x, own.y)
            torch.testing.assert_close(
                (found.before, found.after), (before[role], after), atol=1e-5, rtol=0
            )
        new = torch.randn(2, 8)
        sets |= {"learn": pt.Labels(new, task.model(new).argmin(1)), "keep": result.pins[1]}
