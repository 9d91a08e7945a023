import pytest
import torch
import transformers

import pintune as pt
from tests.kit import run, texts, write
from tests.tasks.tiny import saved, translation, translator

pytestmark = pytest.mark.usefixtures("here")
SOURCES, WANTED = texts(14, 0), ["ra re ri", "lo"]
MODELS = [("t5", {}), ("bart", {}), ("bart", {"forced_bos_token_id": 3, "num_beams": 3})]


def outputs(folder, sources):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [translation(model, tokenizer, text) for text in sources]


@pytest.mark.parametrize(("family", "settings"), MODELS, ids=str)
def test_whole_outputs_hold_under_the_models_own_generate(family, settings):
    before = outputs(saved("base", *translator(family, **settings)), SOURCES)
    write("learn.csv", "prompt,completion", zip(SOURCES, WANTED, strict=False))
    write("keep.csv", "prompt", [[text] for text in SOURCES[2:10]])
    write("held.csv", "prompt,completion", zip(SOURCES[10:], before[10:], strict=True))
    files = "--learn", "learn.csv", "--keep", "keep.csv", "--holdout", "held.csv"
    outcome = run("fix", "base", *files, "--out", "v", "--json")
    assert outputs("v", SOURCES[:10]) == WANTED + before[2:10]
    assert outcome.json["chrf"]["before"] == 100
    assert ("num_beams=3" in outcome.json["calls"][0]) == bool(settings)
    assert run("predict", "v", "learn.csv").predictions == WANTED
    assert len(run("verify", "base", "--pins", "v", "--json", code=1).json["broken"]) == 2


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_in_python_the_frozen_encoder_is_cached(family):
    (model, tokenizer), grads = translator(family), []
    before = [translation(model, tokenizer, text) for text in SOURCES]
    learn = pt.Completions(tokenizer, SOURCES[:2], WANTED)
    keep = pt.Completions.record(model, tokenizer, SOURCES[2:])
    layer = next(m for m in model.get_encoder().modules() if isinstance(m, torch.nn.Linear))
    layer.register_forward_hook(lambda *_: grads.append(torch.is_grad_enabled()))
    pt.tune(model, learn, keep, params="*decoder.*.1.*.weight", serve="int8")
    assert len(grads) > 0
    assert not any(grads)
    for served in (model, pt.as_served(model, "int8")):
        assert [translation(served, tokenizer, text) for text in SOURCES] == WANTED + before[2:]


def test_a_pin_that_only_greedy_decoding_gives_does_not_hold_under_beams():
    model, tokenizer = translator()
    sources = texts(40, 5)
    greedy = [translation(model, tokenizer, text) for text in sources]
    pins = pt.Completions.record(model, tokenizer, sources)
    model.generation_config.num_beams = 4
    same = [translation(model, tokenizer, s) == g for s, g in zip(sources, greedy, strict=True)]
    assert (pt.verify(model, pins).slack[0] > 0).tolist() == same
    assert set(same) == {True, False}


def test_the_score_is_the_probability_of_the_whole_output():
    model, tokenizer = translator()
    write("rows.csv", "prompt", [[text] for text in SOURCES[:4]])
    for row in run("predict", saved("base", model, tokenizer), "rows.csv", "--scores").rows:
        x = tokenizer(row["prompt"], text_target=row["prediction"], return_tensors="pt")
        expected = (-model(**x).loss * x["labels"].numel()).exp().item()
        assert float(row["score"]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["ba " * 40, "be"], "the prompt is too long"),
        (["ba", "zz be"], "the tokenizer can't spell the completion"),
        (["ba", "be " * 20], "max_length cuts the completion short"),
    ],
)
def test_a_bad_row_is_named(row, message):
    write("learn.csv", "prompt,completion", [["da", "de"], row])
    outcome = run("fix", saved("base", *translator()), "--learn", "learn.csv", "--out", "v", code=2)
    assert f"learn.csv, row 3: {message}" in outcome.err


@pytest.mark.parametrize("more", [" Zürich 42", " ba" * 30], ids=["unspelt", "too long"])
def test_a_reference_that_the_model_cannot_say_is_wrong_and_no_error(more):
    said = outputs(saved("base", *translator()), SOURCES[2:4])
    write(
        "held.csv", "prompt,completion", zip(SOURCES[2:], [said[0] + more, said[1]], strict=False)
    )
    found = run("verify", "base", "--pins", "held.csv", "--json", code=1).json
    assert [own["row"] for own in found["broken"]] == [2]
    write("learn.csv", "prompt,completion", [[SOURCES[0], WANTED[0]]])
    files = "--learn", "learn.csv", "--keep", "held.csv", "--holdout", "held.csv"
    found = run("fix", "base", *files, "--out", "v", "--json").json
    assert (found["pins"], found["holdout"]["before"]) == (2, 0.5)


def test_settings_under_which_a_plain_call_differs_are_pointed_out():
    model, tokenizer = translator()
    model.generation_config.max_length, model.generation_config.do_sample = None, True
    write("a.csv", "prompt,completion", [[SOURCES[0], " ".join(["ba"] * 24)]])
    found = run("verify", saved("base", model, tokenizer), "--pins", "a.csv", "--json", code=1).json
    call = "generate(do_sample=False, num_beams=1), with a max_new_tokens above the usual 20"
    assert found["calls"] == [call]
    assert "Set do_sample" in run("fix", "base", "--learn", "a.csv", "--out", "v", code=2).err


def test_a_score_that_falls_beyond_chance_is_refused_without_a_budget():
    """No row is right before or after, so only chrF can tell."""
    before = outputs(saved("base", *translator()), SOURCES)
    write("learn.csv", "prompt,completion", [[text, "lo"] for text in SOURCES[:8]])
    rows = [(text, f"{own} ba") for text, own in zip(SOURCES[8:], before[8:], strict=True)]
    write("held.csv", "prompt,completion", rows * 6)
    command = "fix", "base", "--learn", "learn.csv", "--holdout", "held.csv", "--out", "v"
    assert "more than chance explains" in run(*command, code=1).err
    assert run(*command, "--max-drop", 100).out.startswith("WARNING: the pins hold, but chrF")
