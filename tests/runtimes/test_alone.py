"""A verdict is that of the input alone, on a model that nothing has touched."""

import copy
import warnings

import pytest
import torch
from torch import nn

import pintune as pt
from tests.runtimes.architectures import texts, tiny, tokenizer
from tests.zoo import bits, mlp

CLASSIFY = "text-classification"
TEXTS = texts(0) + texts(1) + texts(2)


@torch.no_grad()
def alone(model, words, inputs):
    return [copy.deepcopy(model)(**words(t, return_tensors="pt")).logits[0] for t in inputs]


def labels(model, words, inputs):
    return torch.stack(alone(model, words, inputs)).argmax(1)


@pytest.mark.parametrize(
    ("kind", "side"), [("phi3", "right"), ("fnet", "right"), ("gpt2", "left"), ("phi3", "left")]
)
def test_a_padded_batch_stands_for_its_texts_alone_and_the_difference_is_said(kind, side):
    model, words = tiny(CLASSIFY, kind), tokenizer(padding_side=side)
    x, y = words(TEXTS, padding=True, return_tensors="pt"), labels(model, words, TEXTS)
    assert torch.equal(pt.Labels.record(model, x).y, y)
    assert pt.verify(model, pt.Labels(x, y)).ok
    y[:4] = (y[:4] + 1) % 3
    pins = pt.Labels(x, y)
    with pytest.warns(UserWarning, match="padded batches"):
        result = pt.tune(model, pins[:4], pins[4:], reach=0)
    assert not result.skipped
    assert "padded batches" in result.summary()
    assert torch.equal(labels(model, words, TEXTS), y)


def test_nothing_is_said_of_padding_that_makes_no_difference():
    model, words = tiny(CLASSIFY, "mistral"), tokenizer(padding_side="left")
    pins = pt.Labels.record(model, words(TEXTS, padding=True, return_tensors="pt"))
    assert not pt.verify(model, pins).cautions


def test_token_labels_follow_their_tokens_out_of_left_padding():
    import transformers

    words = tokenizer(padding_side="left")
    model = transformers.GPT2ForTokenClassification(tiny(CLASSIFY, "gpt2").config).eval()
    x = words(TEXTS, padding=True, return_tensors="pt")
    pins = pt.TokenLabels.record(model, x)
    for y, logits in zip(pins.y, alone(model, words, TEXTS), strict=True):
        assert torch.equal(y[-len(logits) :], logits.argmax(1))
    assert pt.verify(model, pins).ok


def test_a_short_text_leaves_big_bird_as_it_was():
    model, words = tiny(CLASSIFY, "big_bird"), tokenizer()
    layers, y = list(model.modules()), labels(model, words, TEXTS)
    y[-2:] = (y[-2:] + 1) % 3
    pins = pt.Labels(words(TEXTS, padding=True, return_tensors="pt"), y)
    with warnings.catch_warnings(record=True):
        result = pt.tune(model, pins[-2:], pins[:-2], reach=0)
    assert list(model.modules()) == layers
    assert model.bert.attention_type == "block_sparse"
    assert any("replaces its own layers" in text for text in result.cautions)
    assert not result.skipped
    assert torch.equal(labels(model, words, TEXTS), y)


class Crowded(nn.Linear):
    """Like an expert that is over its capacity, it changes only in large batches."""

    def forward(self, x):
        return super().forward(x) + torch.tensor([0.0, 9.0]) * (len(x) > 20)


def test_an_effect_of_the_batch_that_the_probe_misses_does_not_decide():
    model, x = Crowded(4, 2), torch.randn(100, 4)
    wrong = [(0, row) for row in range(100) if model(x[row, None]).argmax() != 1]
    assert pt.verify(model, pt.Labels(x, [1] * 100)).broken == wrong != []


class Touchy(nn.Linear):
    """Like a router at a tie, it changes for a rare input, and only in a batch."""

    def forward(self, x):
        return super().forward(x) + torch.tensor([0, 9]) * (x[:, :1] == 7) * (len(x) > 1)


@pytest.mark.parametrize(
    ("dtype", "serve"), [(torch.float16, []), (torch.bfloat16, []), (torch.float32, ["bf16"])]
)
def test_in_half_precision_a_rare_effect_of_the_batch_does_not_decide(dtype, serve):
    model, x = Touchy(4, 2).to(dtype), torch.randn(100, 4).to(dtype)
    model.weight.data.zero_()
    model.bias.data = torch.tensor([0.0, 2.0]).to(dtype)
    model.weight.data[0, 0], x[:, 0] = 0.5, 0
    x[37, 0] = 7
    found = pt.verify(model, pt.Labels(x, [1] * 100), serve=serve)
    assert found.broken_in["bf16" if serve else "torch"] == [(0, 37)]


def test_in_half_precision_verify_runs_each_pin_once():
    model, x, sizes = mlp(8, 16, 3).bfloat16(), torch.randn(300, 8).bfloat16(), []
    pins = pt.Labels(x, [int(model(row[None]).argmax()) for row in x])
    with model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
        pt.verify(model, pins)
    assert 300 <= sizes.count(1) <= sum(sizes) < 330  # The probe runs a few more.


@pytest.mark.parametrize("fixes", [0, 1])
def test_outputs_hold_alone_or_atol_is_said_to_be_below_rounding(fixes):
    model, x = mlp(64, 256, 4), torch.randn(301, 64)
    model[-1].weight.data *= 3000
    pins, before = pt.Outputs.record(model, x[1:]), bits(model)
    wrong = [(0, i) for i, y in enumerate(pins.y) if (model(x[1 + i, None]) - y).abs().max() > 1e-4]
    assert pt.verify(model, pins).broken == wrong
    learn = pt.Outputs(x[:1], model(x[:1]).detach() + 50) if fixes else None
    result = pt.tune(model, learn, pins, check=False)
    assert not result.skipped
    if result.ok:
        assert all((model(x[1 + i, None]) - y).abs().max() <= 1e-4 for i, y in enumerate(pins.y))
    else:
        assert "atol=0.0001 is below the rounding" in result.message
        assert bits(model) == before


def test_the_autocast_that_accelerate_leaves_plays_no_part():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    model, x = mlp(8, 64, 3), torch.randn(21, 8)
    reloaded = copy.deepcopy(model)
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        model = Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    wrapped = model.forward
    assert (model(x) - reloaded(x)).abs().max() > 1e-4
    result = pt.tune(model, pt.Outputs(x[:1], [[1.0, 0, 0]]), pt.Outputs.record(model, x[1:]))
    assert model.forward is wrapped
    reloaded.load_state_dict(model.state_dict())
    assert pt.verify(reloaded, result.pins).ok
