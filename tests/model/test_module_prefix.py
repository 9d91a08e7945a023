"""A classifier that reads one token is tuned on that token alone, with the same result."""

import copy

import pytest
import torch
import transformers

import pintune as pt
from pintune._model import caching, prefix
from tests.zoo import padded

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 3, "num_labels": 3, "initializer_range": 0.2}


def built(name):
    if name == "vit":
        config = transformers.ViTConfig(image_size=16, patch_size=4, **SIZES)
        model = transformers.ViTForImageClassification(config)
        return model.double().eval(), {"pixel_values": torch.randn(30, 3, 16, 16).double()}
    config = transformers.AutoConfig.for_model(name, vocab_size=40, pad_token_id=0, **SIZES)
    model, x = transformers.AutoModelForSequenceClassification.from_config(config), padded(30)
    x["input_ids"] = (x["input_ids"] + 3) * x["attention_mask"]
    return model.double().eval(), x


def last_layers(model, attention):
    names = [name for name, p in model.named_parameters() if ".2." in name and p.ndim == 2]
    return [name for name in names if ("attn" in name or "attention" in name) == attention]


@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("name", ["bert", "distilbert", "roberta", "gpt2", "llama", "vit"])
def test_one_token_runs_unless_a_tuned_layer_mixes_tokens(name, attention, monkeypatch):
    monkeypatch.setattr(prefix, "WORTH_SKIPPING", 1)
    model, x = built(name)
    twin, keep = copy.deepcopy(model), pt.Labels.record(model, x)
    learn, widths = pt.Labels(keep[:2].x, (keep.y[:2] + 1) % 3), []
    params = last_layers(model, attention)
    layer = model.get_submodule(params[-1].removesuffix(".weight"))
    layer.register_forward_hook(lambda _, args, output: widths.append(output.shape[1]))
    pt.tune(model, learn, keep, params=params)
    assert attention or widths.count(1) > 6

    monkeypatch.setattr(caching, "find_module_prefix", lambda *_: None)
    pt.tune(twin, learn, keep, params=params)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-4, rtol=0)
