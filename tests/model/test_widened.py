"""Frozen half-precision weights are cast as they are used. The reference is a float32 copy."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import pintune as pt
from pintune._model import precision, widened
from pintune._model.state import borrowed
from tests.kit import contents, write
from tests.language import tiny


@pytest.fixture(autouse=True)
def _all_are_large(monkeypatch):
    monkeypatch.setattr(precision, "LARGE", 1)
    monkeypatch.setattr(widened, "CPU_PIECE", 1000)


def convolutions():
    return nn.Sequential(nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.Conv1d(8, 4, 1)), torch.randn(
        2, 3, 9
    )


def attention():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    return nn.Sequential(nn.Linear(5, 32), layer), torch.randn(2, 3, 5)


@pytest.mark.parametrize(
    "make",
    [
        convolutions,
        attention,
        *(lambda k=k: (tiny.model(k), torch.randint(320, (2, 7))) for k in ("gpt2", "llama")),
    ],
)
def test_outputs_and_gradients_are_those_of_a_float32_copy(make):
    model, x = make()
    wide, found = copy.deepcopy(model.bfloat16()).float(), []
    weights = [*model.parameters()]
    for own in (model, wide):
        tuned = [p for p in own.parameters() if p.ndim > 1][
            isinstance(own, transformers.PreTrainedModel) * 2
        ]
        with borrowed(own, [tuned]), precision.widened(own), torch.enable_grad():
            y = getattr(y := own(x), "logits", y)
            found.append((y, *torch.autograd.grad(y.sin().sum(), tuned)))
            copies = [p for p in own.parameters() if not isinstance(p, widened.Widened)]
            assert own is wide or copies == [tuned]
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)
    assert all(
        a is b and a.dtype == torch.bfloat16
        for a, b in zip(weights, model.parameters(), strict=True)
    )


def test_no_whole_matrix_is_made_for_a_product():
    weight, sizes = widened.Widened(torch.randn(300, 40).bfloat16()), []

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if widened.Widened in types:
                return NotImplemented
            if func.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.to):
                sizes.append(args[0].numel())
            return func(*args, **kwargs or {})

    x = torch.randn(4, 6, 40)[:, 3:]
    with Casts():
        y = nn.functional.linear(x, weight)
    torch.testing.assert_close(y, x @ weight.stored.float().T)
    assert 0 < max(sizes) <= widened.CPU_PIECE


@pytest.mark.usefixtures("here", "any_perplexity")
def test_shards_that_did_not_change_are_copies_and_undo_gives_all_back():
    tokenizer = tiny.tokenizer("llama")
    tiny.model("llama").bfloat16().save_pretrained("base", max_shard_size="30kB")
    tokenizer.save_pretrained("base")
    write("learn.csv", "prompt,completion", [(tiny.PROMPTS[0], " Oslo")])
    pt.fix("base", "learn.csv", out="v", params="*2.mlp.down_proj.weight", reference=tiny.TEXT)
    old, new = contents("base"), contents("v")
    places = json.loads(Path("v/model.safetensors.index.json").read_text())["weight_map"]
    assert len({*places.values()}) > 3
    assert {name for name in places.values() if old[name] != new[name]} == {
        places["model.layers.2.mlp.down_proj.weight"]
    }
    fixed = transformers.AutoModelForCausalLM.from_pretrained("v")
    assert tiny.says(fixed, tokenizer, tiny.PROMPTS[0]).startswith(" Oslo")
    pt.undo("v", out="again")
    assert all(old[name] == contents("again")[name] for name in places.values())
