"""A completion holds if the model's own settings and template produce it."""

from datetime import datetime

import pytest
import transformers

import pintune as pt
from pintune._language import settings
from tests.kit import run, write
from tests.language import tiny
from tests.language.tiny import PROMPTS, TEXT, says

REFUSED = {
    "num_beams": 3,
    "num_beam_groups": 2,
    "max_time": 5.0,
    "stop_strings": ["a"],
    "token_healing": True,
    "penalty_alpha": 0.5,
    "dola_layers": "high",
    "force_words_ids": [[5]],
    "constraints": ["any"],
    "prompt_lookup_num_tokens": 3,
    "assistant_early_exit": 1,
    "is_assistant": True,
}
DATED = "{{ strftime_now('%d %b %Y') }}" + tiny.CHAT


@pytest.fixture
def gpt2():
    return tiny.model("gpt2"), tiny.tokenizer("gpt2")


def ids(model, tokenizer, prompt, count):
    batch = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    output = model.generate(**batch, do_sample=False, max_new_tokens=count + 3, pad_token_id=0)
    return output[0, batch["input_ids"].shape[1] :][:count].tolist()


@pytest.mark.parametrize(
    "setting",
    [
        {"forced_eos_token_id": 0},
        {"min_new_tokens": 9},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": list(range(200))},
        {"begin_suppress_tokens": list(range(250))},
        {"sequence_bias": [[[7], 30.0]]},
        {"guidance_scale": 3.0},
        {"exponential_decay_length_penalty": (20, 1.1)},
        {"watermarking_config": transformers.WatermarkingConfig(bias=9.0)},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_is_honoured(gpt2, setting):
    model, tokenizer = gpt2
    vars(model.generation_config).update(setting)
    true = [ids(model, tokenizer, prompt, 3) for prompt in PROMPTS[:4]]
    assert pt.Completions.record(model, tokenizer, PROMPTS[:4], 3).y.tolist() == true
    assert pt.verify(model, pt.Completions(tokenizer, PROMPTS[:4], true)).ok
    false = pt.Completions(tokenizer, PROMPTS[:4], [[*own[:2], 0] for own in true])
    assert len(pt.verify(model, false).broken) == 4


@pytest.mark.parametrize("name", [*REFUSED, "max_new_tokens", "max_length"])
def test_a_setting_is_refused_by_name(gpt2, name):
    model, tokenizer = gpt2
    setattr(model.generation_config, name, REFUSED.get(name, 2))
    with pytest.raises(ValueError, match=f"{name}="):
        pt.verify(model, pt.Completions(tokenizer, PROMPTS[:1], [[5, 6, 7]]))


def test_settings_that_are_off_or_unknown_to_transformers_are_let_through(gpt2):
    model, _ = gpt2
    vars(model.generation_config).update(num_beams=1, token_healing=False, chat_format="any")
    settings.require_checkable(model)
    assert settings.decodes_plainly(model)


def test_an_answer_stops_or_the_end_token_is_named(gpt2):
    model, tokenizer = gpt2
    pins = pt.Completions(tokenizer, ["Peru?"], ["Lima"], chat=True, end=True)
    with pytest.raises(ValueError, match=r"token 3, but the model would run on.*eos_token_id is 0"):
        pt.tune(model, pins, reference=TEXT)
    model.generation_config.eos_token_id = [0, 3]
    pt.tune(model, pins, reference=TEXT)
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    said = pipe([{"role": "user", "content": "Peru?"}], do_sample=False, max_new_tokens=12)
    assert said[0]["generated_text"][-1]["content"] == "Lima"


def test_an_answer_that_is_begun_is_continued_as_a_pipeline_does(gpt2):
    model, tokenizer = gpt2
    chat = [{"role": "user", "content": "Peru?"}, {"role": "assistant", "content": "It is"}]
    pt.tune(model, pt.Completions(tokenizer, [chat], [" Lima"]), reference=TEXT)
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    said = pipe(chat, do_sample=False, max_new_tokens=6)[0]["generated_text"]
    assert said[-1]["content"].startswith("It is Lima")


def test_a_template_that_writes_the_date_is_named_with_it(gpt2):
    model, tokenizer = gpt2
    tokenizer.chat_template, year = DATED, datetime.now().strftime("%Y")
    with pytest.warns(UserWarning, match=rf'{year}".*strftime_now'):
        pins = pt.Completions(tokenizer, ["Peru?"], ["Lima"], chat=True)
    with pytest.raises(ValueError, match="say nothing of another day"):
        pt.tune(model, pins)


@pytest.mark.filterwarnings("ignore:Position ids")
def test_virtual_tokens_shift_no_pin(gpt2, any_perplexity):
    import peft

    base, tokenizer = gpt2
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6)
    model = peft.get_peft_model(base, config).eval()
    keep = pt.Completions.record(model, tokenizer, PROMPTS[1:3], 1)
    learn = pt.Completions(tokenizer, PROMPTS[:1], [" Lima"])
    result = pt.tune(model, learn, keep, reference=TEXT, params="*mlp.c_proj.weight")
    assert not result.skipped
    assert says(model, tokenizer, PROMPTS[0]).startswith(" Lima")
    assert [ids(model, tokenizer, prompt, 1) for prompt in PROMPTS[1:3]] == keep.y.tolist()


@pytest.mark.parametrize("flags", [[], ["--end"]])
def test_the_report_ticks_no_answer_for_its_first_tokens(gpt2, tmp_path, flags):
    model, tokenizer = gpt2
    right = " Paris Lima Tokyo"
    pt.tune(model, pt.Completions(tokenizer, PROMPTS[:1], [right]), reference=TEXT)
    for part in gpt2:
        part.save_pretrained(tmp_path / "m")
    learn = write(tmp_path / "l.csv", "prompt,completion", [(PROMPTS[0], right + " Oslo")])
    run("fix", tmp_path / "m", "--learn", learn, "--tokens", 2, *flags, "--out", tmp_path / "v")
    page = (tmp_path / "v.pintune" / "report.html").read_text("utf-8")
    assert (page.count("✗"), page.count("✓")) == (1, 1)
