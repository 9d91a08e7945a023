"""``serve=``, judged by onnxruntime, torchao and transformers themselves."""

import copy
import importlib.util

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch import nn
from torchao.quantization import (
    Int8WeightOnlyConfig,
    IntxWeightOnlyConfig,
    PerGroup,
    quantize_,
)

import pintune as pt
from tests.language import tiny
from tests.language.tiny import PROMPTS, TEXT, says
from tests.runtimes import architectures
from tests.zoo import bits, mlp

CONFIGS = {"int8": Int8WeightOnlyConfig(), "int4": IntxWeightOnlyConfig(torch.int4, PerGroup(32))}


@pytest.fixture
def task():
    model, x = mlp(32, 64, 3), torch.randn(300, 32)
    model[-1].weight.data *= 20
    y = torch.cat([model(x[:4]).argmin(1), model(x[4:]).argmax(1)])
    return model, x, y, pt.Labels(x, y)


def in_session(path, x):
    session = onnxruntime.InferenceSession(path)
    return torch.tensor(
        np.concatenate([session.run(None, {"input": r[None]})[0] for r in x.numpy()])
    )


@pytest.mark.parametrize("name", ["onnx", "onnx-int8"])
def test_pins_hold_with_their_confidence_in_a_plain_session(task, name, tmp_path):
    model, x, y, pins = task
    result = pt.tune(model, pins[:4], pins[4:], confidence=0.9, serve=[name])
    result.served[name].save(path := tmp_path / "m.onnx")
    promised = torch.cat([own.confidence for own in result.pins])
    for outputs in (model(x), in_session(path, x)):
        assert torch.equal(outputs.argmax(1), y)
        assert (outputs.softmax(1).amax(1) >= promised).all()
    assert (b"MatMulInteger" in path.read_bytes()) == (name == "onnx-int8")
    assert ((in_session(path, x) - model(x)).abs().max() < 1e-4) == (name == "onnx")
    assert pt.verify(model, result.pins, serve=path).ok
    assert f"also checked in: {name}" in result.summary()


@pytest.mark.parametrize("name", ["int8", "int4", "bf16"])
def test_pins_hold_in_a_narrower_model(task, name):
    model, x, y, pins = task
    result = pt.tune(model, pins[:4], pins[4:], serve=name)
    served = copy.deepcopy(model)
    assert torch.equal(served(x).argmax(1), y)
    if name == "bf16":
        served, x = served.bfloat16(), x.bfloat16()
    else:
        quantize_(served, CONFIGS[name])
    assert torch.equal(torch.cat([served(row[None]) for row in x]).argmax(1), y)
    assert torch.equal(result.served[name](x), served(x))


def test_verify_says_in_which_runtime_a_pin_is_broken(task):
    model, x, y, pins = task
    served = copy.deepcopy(model)
    quantize_(served, CONFIGS["int4"])
    wrong = [(0, row) for row in range(296) if served(x[4 + row]).argmax() != y[4 + row]]
    found = pt.verify(model, pins[4:], serve="int4")
    assert found.broken == wrong != []
    assert found.broken_in == {"torch": [], "int4": wrong}


@pytest.mark.parametrize("name", ["int8", "int4", "bf16"])
@pytest.mark.parametrize(
    ("pipeline", "kind"), [("text-generation", "mistral"), ("text-classification", "bert")]
)
def test_a_narrower_model_is_the_one_that_transformers_loads(name, pipeline, kind, tmp_path):
    (model := architectures.tiny(pipeline, kind)).save_pretrained(tmp_path)
    options = {"dtype": torch.bfloat16}
    if name != "bf16":
        options = {"quantization_config": transformers.TorchAoConfig(CONFIGS[name])}
    loaded = architectures.AUTO[pipeline].from_pretrained(tmp_path, **options)
    x = torch.randint(4, 50, (2, 12))
    assert torch.equal(pt.as_served(model, name)(x).logits, loaded(x).logits)
    assert not torch.equal(model(x).logits, loaded(x).logits.float())


@pytest.mark.parametrize("name", ["int8", "int4", "bf16"])
def test_completions_hold_under_generate(name):
    model, tokenizer = tiny.model("gpt2"), tiny.tokenizer("gpt2")
    before = [says(model, tokenizer, prompt, 2) for prompt in PROMPTS[2:6]]
    keep = pt.Completions.record(model, tokenizer, PROMPTS[2:6], 2)
    learn = pt.Completions(tokenizer, PROMPTS[:2], [" Oslo", " Cairo"])
    pt.tune(model, learn, keep, reference=TEXT, serve=name)
    served = pt.as_served(model, name)
    assert not torch.equal(served(keep.y).logits.float(), model(keep.y).logits)
    for own in (model, served):
        assert all(
            map(str.startswith, (says(own, tokenizer, p) for p in PROMPTS), [" Oslo", " Cairo"])
        )
        assert [says(own, tokenizer, prompt, 2) for prompt in PROMPTS[2:6]] == before


def rounded(model, step=0.05):
    for parameter in model.parameters():
        parameter.data = (parameter.data / step).round() * step
    return model


def as_function(model):
    served = rounded(model)
    return lambda batch: served(batch).numpy()


@pytest.mark.parametrize("convert", [rounded, as_function])
def test_a_function_gets_a_copy_and_may_return_any_callable(task, convert):
    model, x, y, pins = task
    pt.tune(model, pins[:4], pins[4:], serve=[convert])
    assert not torch.equal(model(x), (served := rounded(copy.deepcopy(model)))(x))
    assert torch.equal(served(x).argmax(1), y)


@pytest.mark.parametrize("wrap", [lambda m: lambda batch: m(**batch), lambda m: lambda **b: m(**b)])
def test_a_function_takes_a_mapping_whole_or_by_its_keys(wrap):
    model = architectures.tiny("text-classification", "bert")
    x = architectures.tokenizer()(architectures.texts(0), padding=True, return_tensors="pt")
    assert pt.verify(model, pt.Labels.record(model, x), serve=wrap).ok


def test_the_held_out_set_is_scored_and_budgeted_in_each_runtime(task):
    model, _, _, pins = task
    x = torch.randn(400, 32)
    y, old = model(x).argmax(1), pt.as_served(model, "int4")
    options = {"holdout": pt.Labels(x, y), "max_drop": 100, "serve": "int4", "reach": 0}
    result = pt.tune(model, pins[:4], pins[4:], **options)
    was, now = (own(x).argmax(1) == y for own in (old, pt.as_served(model, "int4")))
    held = result.served_holdout["int4"]
    assert (held.negative_flips, held.positive_flips) == ((was & ~now).sum(), (now & ~was).sum())
    assert held.before == pytest.approx(was.float().mean())


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if x.sum() > 1e9 else 1)


class Unusual(nn.Linear):
    def forward(self, x):
        return super().forward(x).double().cosh().log().float() + super().forward(x) * 2


@pytest.mark.parametrize(
    ("layer", "serve", "message"),
    [
        (Branching, "onnx", "onnx can't export the model: .*data-dependent"),
        (Unusual, "onnx", "onnx can't load the exported model: .*Cosh"),
        (nn.Linear, "int4", "multiple of 32"),
        (nn.Linear, "int3", "'int3' is no runtime"),
        (nn.Linear, "old.onnx", "can't follow a change of weights"),
        (nn.Linear, lambda model: None, "returned NoneType"),
        (nn.Linear, lambda model: 1 / 0, "can't convert the model: division by zero"),
        (nn.Linear, 8, "serve takes the names"),
    ],
)
def test_a_failure_names_its_cause_and_changes_nothing(layer, serve, message):
    model, x = layer(4, 3), torch.randn(2, 4)
    before = bits(model)
    with pytest.raises(ValueError, match=message):
        pt.tune(model, pt.Labels(x, model(x).argmin(1)), serve=serve)
    assert bits(model) == before


def test_a_missing_extra_is_named(task, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: None if n == "onnxscript" else find(n)
    )
    with pytest.raises(ValueError, match=r'needs onnxscript.*"\.\[onnx\]"'):
        pt.tune(task[0], task[3], serve="onnx")


def test_inputs_that_quantising_cannot_tell_apart_are_refused():
    model, x = nn.Linear(2, 2), torch.tensor([[1000.0, 0.1], [1000.0, 1.0]])
    before = bits(model)
    with pytest.raises(pt.TuningError, match="onnx-int8 too, which is too coarse") as caught:
        pt.tune(model, pt.Labels(x, [0, 1]), serve="onnx-int8")
    assert caught.value.result.reason == "not_confirmed"
    assert bits(model) == before
