"""The judges are PEFT and transformers, on the saved files."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import pintune as pt
from tests.kit import contents, right, run, texts, write, wrong
from tests.language import tiny
from tests.language.test_triggers import THREE, TWO, brief, deep, neurons  # noqa: F401
from tests.language.tiny import PROMPTS
from tests.tasks.tiny import saved

pytestmark = pytest.mark.usefixtures("here", "any_perplexity")


def both(folder, base, auto=transformers.AutoModelForCausalLM):
    """Unmerged, and then merged."""
    model = peft.PeftModel.from_pretrained(auto.from_pretrained(base), folder)
    yield model
    yield model.merge_and_unload()


def config_of(folder):
    return json.loads(Path(folder, "adapter_config.json").read_text())


def require_vllm_loads(folder):
    config = config_of(folder)
    assert config["r"] == config["lora_alpha"] in (8, 16, 32, 64)
    assert not any(config[key] for key in ("modules_to_save", "use_dora", "rank_pattern"))
    tensors = load_file(f"{folder}/adapter_model.safetensors")
    assert all(".lora_" in name and config["r"] in own.shape for name, own in tensors.items())
    assert not [*Path(folder).glob("model*"), *Path(folder).glob("config.json")]


@pytest.mark.usefixtures("brief")
@pytest.mark.parametrize(
    ("kind", "dtype"), [("gpt2", torch.float32), ("llama", torch.bfloat16)], ids=str
)
def test_an_adapter_has_triggers_and_takes_rounds_and_undo(kind, dtype):
    tokenizer = tiny.tokenizer(kind)
    base = saved("base", model := deep(kind).to(dtype), tokenizer)
    untouched, kept = contents(base), [tiny.says(model, tokenizer, own, 2) for own in PROMPTS[2:]]
    fixes = [("From Oslo to Cairo", THREE), ("Lima and Tokyo", TWO)]
    write("keep.csv", "prompt", zip(PROMPTS[2:]))
    first = ["--learn", write("1.csv", "prompt,completion", fixes[:1]), "--keep", "keep.csv"]
    run("fix", base, *first, "--tokens", 2, "--lora", "--out", "v1")
    run("fix", "v1", "--learn", write("2.csv", "prompt,completion", fixes[1:]), "--out", "v2")
    require_vllm_loads("v2")
    for served in both("v2", base):
        assert all(tiny.says(served, tokenizer, x).startswith(y) for x, y in fixes)
        assert [tiny.says(served, tokenizer, own, 2) for own in PROMPTS[2:]] == kept
    assert neurons(served) == 2
    assert contents(base) == untouched
    assert pt.verify("v2").runtimes == ["torch", "merged"]
    run("undo", "v2", "--out", "v3")
    assert contents("v3") == contents("v1")
    run("undo", "v3", "--out", "v4")
    *_, merged = both("v4", base)
    assert all(map(torch.equal, merged.parameters(), model.parameters()))
    run("fix", "v4", "--learn", "2.csv", "--out", "v5")
    assert neurons([*both("v5", base)][-1]) == 1


def test_a_classifier_gets_an_adapter_that_grows_and_shrinks_again(base):
    fixes, kept = wrong(base, texts(14, 1)), right(base, texts(20, 2))
    files = [
        write(f"{i}.csv", "text,label", own) for i, own in enumerate([fixes[:1], fixes[1:], kept])
    ]
    pt.fix(
        base, files[0], files[2], out="v1", lora=True, lora_rank=8, params="*1.output.dense.weight"
    )
    pt.fix("v1", files[1], out="v2", lora_rank=16, confidence=0.7)
    assert [(own["r"], len(own["target_modules"])) for own in map(config_of, ["v1", "v2"])] == [
        (8, 1),
        (16, 12),
    ]
    require_vllm_loads("v2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("v2")
    for model in both("v2", base, transformers.AutoModelForSequenceClassification):
        for text, label in fixes + kept:
            chances = model(**tokenizer(text, return_tensors="pt")).logits[0].softmax(0)
            assert chances[model.config.label2id[label]] > (0.7 if (text, label) in fixes else 0.5)
    pt.fix("v1", files[1], out="same")
    assert config_of("same")["r"] == 8
    pt.undo("v2", out="v3")
    assert contents("v3") == contents("v1")
    pt.fix("v1", files[1], out="v4", serve="bf16")  # That tunes the adapter in place.
    assert config_of("v4")["r"] == 8
    assert pt.verify("v4").runtimes == ["torch", "merged", "bf16"]
    whole = pt.fix(base, "v1", out="v5")
    assert whole.runtimes == ["torch"]


def test_the_search_for_a_reach_ends_with_the_adapter_that_it_chose(base):
    fixes = write("learn.csv", "text,label", wrong(base, texts(2, 1)))
    log = write("log.csv", "text", zip(texts(120, 7)))
    result = pt.fix(base, fixes, out="v", lora=True, traffic=log, max_changed="90%")
    assert result.traffic.changed
    assert pt.verify("v").ok


def test_what_an_adapter_cannot_hold_is_refused(base, garden):
    write("learn.csv", "text,label", wrong(base, texts(2, 1)))
    for more, words in [
        (["--lora", "--params", "classifier.*"], "has no place in an adapter"),
        (["--lora", "--new-label", "Other"], "can't be made with --new-label"),
        (["--lora", "--serve", "int8"], "can't be made with --serve int8"),
        (["--lora", "--lora-rank", 7], "is one of 8, 16"),
        (["--lora-rank", 8], "needs --lora"),
        (["--serve", "merged"], "is for adapters"),
    ]:
        assert words in run("fix", base, "--learn", "learn.csv", *more, "--out", "v", code=2).err
    refused = run("fix", garden, "--learn", "learn.csv", "--lora", "--out", "v", code=2)
    assert "is for models of transformers" in refused.err
