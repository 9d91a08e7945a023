"""Default parameters where a block holds more than attention and a feed-forward layer."""

import pytest
import torch
import transformers

import pintune as pt
from pintune._language.editors.split import SplitEdit
from tests.runtimes.architectures import texts, tiny, tokenizer

FAMILIES = "bamba deepseek_v4 falcon_h1 gemma4_text gpt_oss mixtral qwen2_moe qwen3_moe qwen3_next"


@pytest.mark.parametrize("family", FAMILIES.split())
def test_the_default_is_what_the_feed_forward_layer_writes_with(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks it")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.CONFIG_MAPPING[family]())
    chosen = SplitEdit(edits=2, named=0).parameters(model, set(model.parameters()))
    names = [name for name, parameter in model.named_parameters() if parameter in chosen]
    assert len(names) == 4
    assert all(name.removesuffix(".weight").endswith(".down_proj") for name in names)


@pytest.mark.usefixtures("any_perplexity")
@pytest.mark.parametrize("family", ["gpt_oss", "qwen2_moe"])
def test_a_mixture_of_experts_learns_edits(family):
    model, words = tiny("text-generation", family), tokenizer(ends=False)
    prompts, others = texts(0)[:2], texts(1)
    keep = pt.Completions.record(model, words, others, max_new_tokens=2)
    wanted = [" " + text.split()[0] for text in others[:2]]
    pt.tune(model, pt.Completions(words, prompts, wanted), keep)
    for prompt, word in zip(prompts, wanted, strict=True):
        ids = words(prompt, return_tensors="pt")["input_ids"]
        assert words.decode(model(ids).logits[0, -1].argmax()) == word
